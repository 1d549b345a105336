#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cpu/head_copy.h"
#include "kernels/kv_halves.h"
#include "kernels/kv_store.h"
#include "kernels/page_memory.h"

namespace kvrelay {

// Memory is [group of pages][layer][head][keys, values][page in group][sheet]. Low page ids thus
// use low addresses, and pages with consecutive ids give attention long runs to read. A group
// is a whole extent if those are laid out by layer.
//
// A sheet is a run of strips. A strip has kBlockSlots slots if that divides the page, and is the
// whole page if not. Its values are [slot][head_dim], and its keys [head_dim][slot], so that slots
// lie across vector lanes. An int8 strip ends with a scale for each slot.
class CpuKvStore final : public KvStore, public KvHalves {
 public:
  CpuKvStore(const KvGeometry& geometry, int num_pages);

  const KvGeometry& geometry() const override { return geometry_; }
  int num_pages() const override { return num_pages_; }
  void CopyPage(PageId from, PageId to) override;
  bool Commit(PageId page) override;
  void Prepare(PageId page) override { memory_.Prepare(page); }
  void Discard(std::span<const PageId> pages) override { memory_.Discard(pages); }
  int64_t committed_bytes() const override { return memory_.committed_bytes(); }
  void Gather(const KvSlots& slots, DType dtype, void* host) const override;
  void Scatter(const KvSlots& slots, DType dtype, const void* host) override;
  void GatherHalf(const KvSlots& slots, KvHalf half, DType dtype, void* host) const override;
  void ScatterHalf(const KvSlots& slots, KvHalf half, DType dtype, const void* host) override;

  // SheetArray::OffsetOf() with shifts in place of its division: attention asks for every block.
  std::byte* Sheet(PageId page, int layer, int head, KvHalf half) const {
    const int64_t sheet_in_page =
        (int64_t{layer} * geometry_.num_heads + head) * 2 + (half == KvHalf::kValues);
    const int64_t group = page >> group_shift_;
    const int64_t first_in_group = (group * sheets_per_page_ + sheet_in_page) << group_shift_;
    return memory_.data() + (first_in_group + page - (group << group_shift_)) * sheet_bytes_;
  }

  HeadView<std::byte> Slot(PageId page, int slot, int layer, int head, KvHalf half) const;

 private:
  // Scatters from `host` if Byte is const, and gathers to it if not.
  template <class Byte>
  void Exchange(const KvSlots& slots, DType dtype, Byte* host) const;
  // The same for the keys or the values. Only int8 and fp8 use `scales`.
  template <class Byte>
  void ExchangeHalf(const KvSlots& slots, KvHalf half, DType dtype, Byte* host, Byte* scales) const;
  // The same for every head's strip at `slot`, of 16-bit elements that need no conversion.
  template <class Byte>
  void ExchangeStrips(const KvSlots& slots, int slot, KvHalf half, Byte* host) const;

  KvGeometry geometry_;
  int num_pages_;
  int group_shift_;  // a group has 2^group_shift_ pages
  int64_t sheets_per_page_;
  int64_t sheet_bytes_;
  PageMemory memory_;
};

}  // namespace kvrelay
