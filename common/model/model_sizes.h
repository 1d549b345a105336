#pragma once

#include <cstdint>
#include <vector>

namespace kvrelay {

// A weight's owner is the index of its layer, or one of these.
inline constexpr int kInputOwner = -1;
inline constexpr int kOutputOwner = -2;

// The bytes of a model's weights, by the parts that can be placed on different devices.
struct ModelSizes {
  explicit ModelSizes(int num_layers = 0) : layer_bytes(num_layers), expert_bytes(num_layers) {}

  int64_t input_bytes = 0;   // The embedding tables, which go with the first layer.
  int64_t output_bytes = 0;  // The head and its norm, and the tables if the head is tied to them.
  std::vector<int64_t> layer_bytes;
  std::vector<int64_t> expert_bytes;  // The part of each layer's bytes that its experts take.

  void Add(int owner, bool is_expert, int64_t size_bytes) {
    if (is_expert) expert_bytes[owner] += size_bytes;
    (owner == kInputOwner    ? input_bytes
     : owner == kOutputOwner ? output_bytes
                             : layer_bytes[owner]) += size_bytes;
  }

  // The bytes left for the last device if the host has what a ModelSplit with these numbers gives
  // it.
  int64_t BytesBeyond(int num_host_layers, int num_host_expert_layers = 0) const {
    int64_t size_bytes = output_bytes + (num_host_layers == 0 ? input_bytes : 0);
    for (int layer = num_host_layers; layer < std::ssize(layer_bytes); ++layer) {
      size_bytes += layer_bytes[layer] - (layer < num_host_expert_layers ? expert_bytes[layer] : 0);
    }
    return size_bytes;
  }
  int64_t total_bytes() const { return BytesBeyond(0); }
};

}  // namespace kvrelay
