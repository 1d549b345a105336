#include "common/kv/swapped_kv.h"

#include <algorithm>

#include "common/base/units.h"
#include "common/format/kv_block.h"

namespace kvrelay {

void HostKv::Fill(const KvStore& store, std::span<const PageId> pages, int num_slots) {
  geometry_ = store.geometry();
  for (int first = 0; first < num_slots; first += kBlockSlots) {
    const int count = std::min(kBlockSlots, num_slots - first);
    for (int layer = 0; layer < geometry_.num_layers; ++layer) {
      const auto block =
          std::make_shared<std::string>(count * geometry_.SlotBytes(geometry_.dtype), 0);
      store.Gather({pages, layer, first, count}, geometry_.dtype, block->data());
      blocks_.push_back(block);
    }
  }
}

absl::Status HostKv::SwapIn(SlotRange slots, std::span<const PageId> pages, KvStore& store) const {
  for (int first = slots.begin; first < slots.end;) {
    const int index = first / kBlockSlots;
    const int count = std::min(slots.end, (index + 1) * kBlockSlots) - first;
    for (int layer = 0; layer < geometry_.num_layers; ++layer) {
      ScatterPart(*blocks_[index * geometry_.num_layers + layer], geometry_.dtype,
                  first % kBlockSlots, {pages, layer, first, count}, store);
    }
    first += count;
  }
  return absl::OkStatus();
}

std::shared_ptr<const SwappedKv> HostKv::Shrink(int num_slots) const {
  const auto prefix = std::make_shared<HostKv>(*this);
  prefix->blocks_.resize(CeilDiv(num_slots, kBlockSlots) * geometry_.num_layers);
  const int num_last = num_slots % kBlockSlots;
  for (auto& block : std::span(prefix->blocks_).last(num_last > 0 ? geometry_.num_layers : 0)) {
    if (std::ssize(*block) == num_last * geometry_.SlotBytes(geometry_.dtype)) break;
    block =
        std::make_shared<std::string>(SliceBlock(*block, geometry_, geometry_.dtype, 0, num_last));
  }
  return prefix;
}

}  // namespace kvrelay
