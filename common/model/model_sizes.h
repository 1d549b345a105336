#pragma once

#include <cstdint>
#include <numeric>
#include <vector>

namespace kvrelay {

// A weight's owner is the index of its layer, or one of these.
inline constexpr int kInputOwner = -1;
inline constexpr int kOutputOwner = -2;

// The bytes of a model's weights, by the parts that can be placed on different devices.
struct ModelSizes {
  int64_t input_bytes = 0;   // The embedding tables, which go with the first layer.
  int64_t output_bytes = 0;  // The head and its norm, and the tables if the head is tied to them.
  std::vector<int64_t> layer_bytes;

  int64_t& BytesOf(int owner) {
    if (owner == kInputOwner) return input_bytes;
    return owner == kOutputOwner ? output_bytes : layer_bytes[owner];
  }

  // The bytes left for the last device if the first `num_host_layers` layers are on the host.
  int64_t BytesBeyond(int num_host_layers) const {
    return std::accumulate(layer_bytes.begin() + num_host_layers, layer_bytes.end(),
                           output_bytes + (num_host_layers == 0 ? input_bytes : 0));
  }
  int64_t total_bytes() const { return BytesBeyond(0); }
};

}  // namespace kvrelay
