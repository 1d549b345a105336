// A model whose first layers run on the host, and the rest, with the head, on its own back end.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/backend.h"

namespace kvrelay {

// The default is no split.
struct LayerSplit {
  Backend* host = nullptr;  // computes in the host's memory, and outlives the model
  int num_host_layers = 0;
};

// What a model will take, known before it is loaded. A back end's padding is not counted.
struct ModelSizes {
  int64_t input_bytes = 0;   // the tables that go where the first layer goes
  int64_t output_bytes = 0;  // the head, and the tables if it is tied to them
  std::vector<int64_t> layer_bytes;

  // The weights that stay on the model's own back end, which keeps at least one layer.
  int64_t BytesBeyond(int num_host_layers) const;
};

// For the layers from `first_layer` on, numbered from 0.
AttentionSpec FromLayer(AttentionSpec spec, int first_layer);

}  // namespace kvrelay
