#include "kernels/cpu/cpu_kv_store.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <type_traits>

#include "kernels/cpu/kernel_table.h"
#include "kernels/host_address_space.h"

namespace kvrelay {
namespace {

// Memory becomes resident about this many tokens at a time.
constexpr int kGroupSlots = 256;

int GroupShift(const KvGeometry& geometry, int num_pages) {
  const PoolLayout& layout = geometry.layout;
  const int most = layout.has_extents() ? layout.extent_pages : num_pages;
  const unsigned num_group_pages =
      layout.is_by_layer ? most : std::max(1, std::min(kGroupSlots / geometry.page_size, most));
  return std::countr_zero(std::bit_floor(num_group_pages));
}

PageMemory ReservePages(const SheetArray& sheets, const PoolLayout& layout, int num_pages) {
  const int num_ids = layout.NumIds(num_pages);
  return {ReserveOnHost(sheets.End(num_ids), layout.is_by_layer), {sheets}, num_ids};
}

}  // namespace

CpuKvStore::CpuKvStore(const KvGeometry& geometry, int num_pages)
    : geometry_(geometry),
      num_pages_(num_pages),
      group_shift_(GroupShift(geometry, num_pages)),
      sheets_per_page_(int64_t{2} * geometry.num_layers * geometry.num_heads),
      sheet_bytes_(geometry.page_size * geometry.HeadBytes(geometry.dtype)),
      memory_(ReservePages({0, int64_t{1} << group_shift_, sheets_per_page_, sheet_bytes_},
                           geometry.layout, num_pages)) {}

HeadView<std::byte> CpuKvStore::Slot(PageId page, int slot, int layer, int head,
                                     KvHalf half) const {
  const DType dtype = geometry_.dtype;
  const bool is_blocked = geometry_.page_size % kBlockSlots == 0;
  const int strip_slots = is_blocked ? kBlockSlots : geometry_.page_size;
  const int index = is_blocked ? slot % kBlockSlots : slot;
  const int64_t row_bytes = geometry_.head_dim * SizeOf(dtype);
  std::byte* strip = Sheet(page, layer, head, half) + (slot - index) * geometry_.HeadBytes(dtype);
  std::byte* scale = strip + strip_slots * row_bytes + index * SizeOfScale(dtype);
  if (half == KvHalf::kValues) return {{strip + index * row_bytes, dtype}, scale};
  return {{strip + index * SizeOf(dtype), dtype, strip_slots}, scale};
}

void CpuKvStore::CopyPage(PageId from, PageId to) {
  memory_.Require({&to, 1});
  for (int layer = 0; layer < geometry_.num_layers; ++layer) {
    for (int head = 0; head < geometry_.num_heads; ++head) {
      for (const KvHalf half : {KvHalf::kKeys, KvHalf::kValues}) {
        std::memmove(Sheet(to, layer, head, half), Sheet(from, layer, head, half), sheet_bytes_);
      }
    }
  }
}

// A long prompt's pages are all committed at once, and warmed while the first are computed.
bool CpuKvStore::Commit(PageId page) {
  memory_.Prepare(page);
  return memory_.Commit(page);
}

template <class Byte>
void CpuKvStore::ExchangeStrip(std::byte* strip, KvHalf half, Byte* host) const {
  constexpr int64_t kDimBytes = 2 * kBlockSlots;
  const int dim = geometry_.head_dim;
  const int64_t row_bytes = int64_t{2} * dim, token_bytes = row_bytes * geometry_.num_heads;
  if (half == KvHalf::kKeys) {
    if constexpr (std::is_const_v<Byte>) {
      Transpose16Bit(host, token_bytes, kBlockSlots, dim, strip, kDimBytes);
    } else {
      Transpose16Bit(strip, kDimBytes, dim, kBlockSlots, host, token_bytes);
    }
    return;
  }
  for (int slot = 0; slot < kBlockSlots; ++slot, strip += row_bytes, host += token_bytes) {
    if constexpr (std::is_const_v<Byte>) {
      std::memcpy(strip, host, row_bytes);
    } else {
      std::memcpy(host, strip, row_bytes);
    }
  }
}

template <class Byte>
void CpuKvStore::Exchange(const KvSlots& slots, DType dtype, Byte* host) const {
  const int num_heads = geometry_.num_heads, end = slots.first + slots.count;
  const bool moves_strips = dtype == geometry_.dtype && SizeOf(dtype) == 2 &&
                            geometry_.page_size % kBlockSlots == 0 &&
                            geometry_.head_dim % kTransposeTile == 0;
  const int64_t row_bytes = geometry_.head_dim * SizeOf(dtype);
  Byte* scales = host + row_bytes * 2 * slots.count * num_heads;
  for (const KvHalf half : {KvHalf::kKeys, KvHalf::kValues}) {
    for (int slot = slots.first; slot < end;) {
      const bool is_strip = moves_strips && slot % kBlockSlots == 0 && slot + kBlockSlots <= end;
      const PageId page = slots.pages[slot / geometry_.page_size];
      const int slot_in_page = slot % geometry_.page_size;
      for (int head = 0; head < num_heads; ++head, scales += SizeOfScale(dtype)) {
        const HeadView<std::byte> stored = Slot(page, slot_in_page, slots.layer, head, half);
        const HeadView<Byte> on_host = {{host + head * row_bytes, dtype}, scales};
        if (is_strip) {
          ExchangeStrip(stored.elements.data, half, on_host.elements.data);
        } else if constexpr (std::is_const_v<Byte>) {
          CopyHead(on_host, stored, geometry_.head_dim);
        } else {
          CopyHead(stored.AsConst(), on_host, geometry_.head_dim);
        }
      }
      const int count = is_strip ? kBlockSlots : 1;
      slot += count;
      host += count * num_heads * row_bytes;
    }
  }
}

void CpuKvStore::Gather(const KvSlots& slots, DType dtype, void* host) const {
  Exchange(slots, dtype, static_cast<std::byte*>(host));
}

void CpuKvStore::Scatter(const KvSlots& slots, DType dtype, const void* host) {
  memory_.Require(slots.TouchedPages(geometry_.page_size));
  Exchange(slots, dtype, static_cast<const std::byte*>(host));
}

}  // namespace kvrelay
