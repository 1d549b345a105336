#include "kernels/attention.h"

#include <algorithm>
#include <stdexcept>

namespace kvrelay {

AttentionSpec AttentionSpec::ForLayers(std::span<const int> layers) const {
  AttentionSpec part = *this;
  part.ropes.clear();
  part.layer_ropes.clear();
  std::vector<int> used;
  for (const int layer : layers) {
    const int rope = RopeIndexOf(layer);
    part.layer_ropes.push_back(static_cast<int>(std::ranges::find(used, rope) - used.begin()));
    if (part.layer_ropes.back() < std::ssize(used)) continue;
    used.push_back(rope);
    part.ropes.push_back(ropes[rope]);
  }
  return part;
}

void CheckContiguity(const PagedBatch& batch, const PoolLayout& layout) {
  for (size_t s = 0; layout.has_extents() && s < batch.kv_last_page_len.size(); ++s) {
    for (int i = batch.kv_indptr[s] + 1; i < batch.kv_indptr[s + 1]; ++i) {
      if (batch.kv_indices[i] == batch.kv_indices[i - 1] + 1) continue;
      throw std::logic_error("a sequence in a pool of extents is not contiguous");
    }
  }
}

}  // namespace kvrelay
