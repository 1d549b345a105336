#pragma once

namespace kvrelay {

// What transformers names the weights of one format: a single file, or an index of shards.
struct WeightsFiles {
  const char* single;
  const char* index;
};

// The preferred one first.
inline constexpr WeightsFiles kWeightsFiles[] = {
    {"model.safetensors", "model.safetensors.index.json"},
    {"pytorch_model.bin", "pytorch_model.bin.index.json"}};

inline constexpr char kAnyWeightsFile[] = "model.safetensors, pytorch_model.bin or index of either";

}  // namespace kvrelay
