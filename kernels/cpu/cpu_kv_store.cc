#include "kernels/cpu/cpu_kv_store.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "kernels/cpu/kernel_table.h"

namespace kvrelay {
namespace {

// Memory becomes resident about this many tokens at a time.
constexpr int kGroupSlots = 256;

int GroupShift(int page_size, int num_pages) {
  const unsigned num_group_pages = std::max(1, std::min(kGroupSlots / page_size, num_pages));
  return std::countr_zero(std::bit_floor(num_group_pages));
}

int64_t WholeGroups(int64_t num_pages, int group_shift) {
  return ((num_pages + (1 << group_shift) - 1) >> group_shift) << group_shift;
}

}  // namespace

CpuKvStore::CpuKvStore(const KvGeometry& geometry, int num_pages)
    : geometry_(geometry),
      num_pages_(num_pages),
      group_shift_(GroupShift(geometry.page_size, num_pages)),
      sheets_per_page_(int64_t{2} * geometry.num_layers * geometry.num_heads),
      sheet_bytes_(int64_t{geometry.page_size} * geometry.head_dim * SizeOf(geometry.dtype)),
      memory_(WholeGroups(num_pages, group_shift_) * geometry.PageBytes(),
              MappedMemory::Use::kSparse) {}

Strided<std::byte> CpuKvStore::Slot(PageId page, int slot, int layer, int head, KvHalf half) const {
  std::byte* sheet = Sheet(page, layer, head, half);
  const DType dtype = geometry_.dtype;
  const int64_t head_dim = geometry_.head_dim;
  if (half == KvHalf::kValues) return {sheet + slot * head_dim * SizeOf(dtype), dtype};
  if (geometry_.page_size % kBlockSlots != 0) {
    return {sheet + slot * SizeOf(dtype), dtype, geometry_.page_size};
  }
  const int64_t first = RoundDown(slot, kBlockSlots) * head_dim + slot % kBlockSlots;
  return {sheet + first * SizeOf(dtype), dtype, kBlockSlots};
}

void CpuKvStore::CopyPage(PageId from, PageId to) {
  for (int layer = 0; layer < geometry_.num_layers; ++layer) {
    for (int head = 0; head < geometry_.num_heads; ++head) {
      for (const KvHalf half : {KvHalf::kKeys, KvHalf::kValues}) {
        std::memmove(Sheet(to, layer, head, half), Sheet(from, layer, head, half), sheet_bytes_);
      }
    }
  }
}

template <class Visit>
void CpuKvStore::ForEachHead(const KvSlots& slots, const Visit& visit) const {
  int64_t offset = 0;
  for (const KvHalf half : {KvHalf::kKeys, KvHalf::kValues}) {
    for (int slot = slots.first; slot < slots.first + slots.count; ++slot) {
      const PageId page = slots.pages[slot / geometry_.page_size];
      const int slot_in_page = slot % geometry_.page_size;
      for (int head = 0; head < geometry_.num_heads; ++head, offset += geometry_.head_dim) {
        visit(Slot(page, slot_in_page, slots.layer, head, half), offset);
      }
    }
  }
}

void CpuKvStore::Gather(const KvSlots& slots, DType dtype, void* host) const {
  const Strided<std::byte> target = {static_cast<std::byte*>(host), dtype};
  ForEachHead(slots, [&](Strided<std::byte> head, int64_t offset) {
    CopyStrided(head.AsConst(), target.Skip(offset), geometry_.head_dim);
  });
}

void CpuKvStore::Scatter(const KvSlots& slots, DType dtype, const void* host) {
  const Strided<const std::byte> source = {static_cast<const std::byte*>(host), dtype};
  ForEachHead(slots, [&](Strided<std::byte> head, int64_t offset) {
    CopyStrided(source.Skip(offset), head, geometry_.head_dim);
  });
}

}  // namespace kvrelay
