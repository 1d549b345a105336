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

// Copies a strip's rows, whose size is a multiple of 16 bytes. They are too short to be worth a
// call of memcpy() each.
void CopyRows(const std::byte* source, int64_t source_row_bytes, int64_t size_bytes,
              std::byte* target, int64_t target_row_bytes) {
  constexpr int kVectorBytes = 2 * kTransposeTile;
  for (int row = 0; row < kBlockSlots; ++row) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < size_bytes; i += kVectorBytes) {
      std::memcpy(target + row * target_row_bytes + i, source + row * source_row_bytes + i,
                  kVectorBytes);
    }
  }
}

// Scatters one head's strip of 16-bit elements from `host` if Byte is const, and gathers it if not.
// On the host, tokens lie `token_bytes` apart.
template <class Byte>
void ExchangeStrip(std::byte* strip, KvHalf half, int head_dim, Byte* host, int64_t token_bytes) {
  constexpr int64_t kDimBytes = 2 * kBlockSlots;
  const int64_t row_bytes = int64_t{2} * head_dim;
  if constexpr (std::is_const_v<Byte>) {
    if (half == KvHalf::kValues) return CopyRows(host, token_bytes, row_bytes, strip, row_bytes);
    Transpose16Bit(host, token_bytes, kBlockSlots, head_dim, strip, kDimBytes);
  } else {
    if (half == KvHalf::kValues) return CopyRows(strip, row_bytes, row_bytes, host, token_bytes);
    Transpose16Bit(strip, kDimBytes, head_dim, kBlockSlots, host, token_bytes);
  }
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

// The processor's own prefetcher cannot follow a transpose, or jump from page to page. So each
// strip prefetches the next, even beyond `slots`, where the next call is likely to start.
template <class Byte>
void CpuKvStore::ExchangeStrips(const KvSlots& slots, int slot, KvHalf half, Byte* host) const {
  constexpr int kLineBytes = 64;
  const int page_size = geometry_.page_size;
  const int64_t row_bytes = int64_t{2} * geometry_.head_dim;
  const auto strip_at = [&](int first) {
    return Sheet(slots.pages[first / page_size], slots.layer, 0, half) +
           first % page_size * row_bytes;
  };
  const bool is_last = (slot + kBlockSlots) / page_size >= std::ssize(slots.pages);
  std::byte* const strip = strip_at(slot);
  const std::byte* const next = is_last ? strip : strip_at(slot + kBlockSlots);
  const int64_t head_stride = 2 * sheet_bytes_ << group_shift_;
  for (int head = 0; head < geometry_.num_heads; ++head) {
    for (int64_t i = 0; i < kBlockSlots * row_bytes; i += kLineBytes) {
      __builtin_prefetch(next + head * head_stride + i);
    }
    ExchangeStrip(strip + head * head_stride, half, geometry_.head_dim, host + head * row_bytes,
                  row_bytes * geometry_.num_heads);
  }
}

template <class Byte>
void CpuKvStore::ExchangeHalf(const KvSlots& slots, KvHalf half, DType dtype, Byte* host,
                              Byte* scales) const {
  const int num_heads = geometry_.num_heads, end = slots.first + slots.count;
  const bool moves_strips = dtype == geometry_.dtype && SizeOf(dtype) == 2 &&
                            geometry_.page_size % kBlockSlots == 0 &&
                            geometry_.head_dim % kTransposeTile == 0;
  const int64_t row_bytes = geometry_.head_dim * SizeOf(dtype);
  for (int slot = slots.first; slot < end;) {
    if (moves_strips && slot % kBlockSlots == 0 && slot + kBlockSlots <= end) {
      ExchangeStrips(slots, slot, half, host);
      slot += kBlockSlots;
      host += row_bytes * num_heads * kBlockSlots;
      continue;
    }
    const PageId page = slots.pages[slot / geometry_.page_size];
    const int slot_in_page = slot++ % geometry_.page_size;
    for (int head = 0; head < num_heads; ++head, host += row_bytes, scales += SizeOfScale(dtype)) {
      const HeadView<std::byte> stored = Slot(page, slot_in_page, slots.layer, head, half);
      const HeadView<Byte> on_host = {{host, dtype}, scales};
      if constexpr (std::is_const_v<Byte>) {
        CopyHead(on_host, stored, geometry_.head_dim);
      } else {
        CopyHead(stored.AsConst(), on_host, geometry_.head_dim);
      }
    }
  }
}

template <class Byte>
void CpuKvStore::Exchange(const KvSlots& slots, DType dtype, Byte* host) const {
  const int64_t num_rows = int64_t{slots.count} * geometry_.num_heads;
  const int64_t half_bytes = num_rows * geometry_.head_dim * SizeOf(dtype);
  Byte* const scales = host + 2 * half_bytes;
  ExchangeHalf(slots, KvHalf::kKeys, dtype, host, scales);
  ExchangeHalf(slots, KvHalf::kValues, dtype, host + half_bytes,
               scales + num_rows * SizeOfScale(dtype));
}

void CpuKvStore::Gather(const KvSlots& slots, DType dtype, void* host) const {
  Exchange(slots, dtype, static_cast<std::byte*>(host));
}

void CpuKvStore::Scatter(const KvSlots& slots, DType dtype, const void* host) {
  memory_.Require(slots.TouchedPages(geometry_.page_size));
  Exchange(slots, dtype, static_cast<const std::byte*>(host));
}

void CpuKvStore::GatherHalf(const KvSlots& slots, KvHalf half, DType dtype, void* host) const {
  ExchangeHalf<std::byte>(slots, half, dtype, static_cast<std::byte*>(host), /*scales=*/nullptr);
}

void CpuKvStore::ScatterHalf(const KvSlots& slots, KvHalf half, DType dtype, const void* host) {
  memory_.Require(slots.TouchedPages(geometry_.page_size));
  ExchangeHalf<const std::byte>(slots, half, dtype, static_cast<const std::byte*>(host),
                                /*scales=*/nullptr);
}

}  // namespace kvrelay
