#include "common/kv/swapped_kv.h"

#include <algorithm>

#include "common/base/units.h"
#include "common/format/kv_block.h"

namespace kvrelay {

void HostKv::Fill(const KvStore& store, PageLists pages, int num_slots, StateId state) {
  geometry_ = store.geometry();
  layers_.resize(geometry_.num_layers);
  for (int layer = 0; layer < geometry_.num_layers; ++layer) {
    const LayerShape shape = geometry_.ShapeOf(layer);
    const auto add_block = [&](const KvSlots& slots) {
      const auto block =
          std::make_shared<std::string>(slots.count * shape.SlotBytes(geometry_.dtype), 0);
      store.Gather(slots, geometry_.dtype, block->data());
      layers_[layer].push_back(block);
    };
    if (shape.is_recurrent() && state != kNoState) add_block({{&state, 1}, layer, 0, 1});
    for (int first = 0; shape.has_pages() && first < num_slots; first += kBlockSlots) {
      add_block(pages.Slots(geometry_, layer, first, std::min(kBlockSlots, num_slots - first)));
    }
  }
}

absl::Status HostKv::SwapIn(SlotRange slots, PageLists pages, StateId state, KvStore& store) const {
  for (int layer = 0; layer < geometry_.num_layers; ++layer) {
    const LayerShape shape = geometry_.ShapeOf(layer);
    if (shape.is_recurrent()) {
      store.Scatter({{&state, 1}, layer, 0, 1}, geometry_.dtype, layers_[layer].at(0)->data());
    }
    for (int first = slots.begin; shape.has_pages() && first < slots.end;) {
      const int index = first / kBlockSlots;
      const int count = std::min(slots.end, (index + 1) * kBlockSlots) - first;
      ScatterPart(*layers_[layer][index], geometry_.dtype, first % kBlockSlots,
                  pages.Slots(geometry_, layer, first, count), store);
      first += count;
    }
  }
  return absl::OkStatus();
}

std::shared_ptr<const SwappedKv> HostKv::Shrink(int num_slots) const {
  const auto prefix = std::make_shared<HostKv>(*this);
  const int num_last = num_slots % kBlockSlots;
  for (int layer = 0; layer < geometry_.num_layers; ++layer) {
    const LayerShape shape = geometry_.ShapeOf(layer);
    if (!shape.has_pages()) continue;
    std::vector<Block>& blocks = prefix->layers_[layer];
    blocks.resize(CeilDiv(num_slots, kBlockSlots));
    if (num_last == 0 ||
        std::ssize(*blocks.back()) == num_last * shape.SlotBytes(geometry_.dtype)) {
      continue;
    }
    blocks.back() = std::make_shared<std::string>(
        SliceBlock(*blocks.back(), shape, geometry_.dtype, 0, num_last));
  }
  return prefix;
}

}  // namespace kvrelay
