#include "common/model/split.h"

#include <numeric>

namespace kvrelay {

int64_t ModelSizes::BytesBeyond(int num_host_layers) const {
  return std::accumulate(layer_bytes.begin() + num_host_layers, layer_bytes.end(),
                         output_bytes + (num_host_layers == 0 ? input_bytes : 0));
}

AttentionSpec FromLayer(AttentionSpec spec, int first_layer) {
  std::vector<int>& ropes = spec.layer_ropes;
  if (!ropes.empty()) ropes.erase(ropes.begin(), ropes.begin() + first_layer);
  return spec;
}

}  // namespace kvrelay
