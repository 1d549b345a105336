// The rules by which transformers chooses a model's weights, shared by the loader and the hub.
#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace kvrelay {

// The files that transformers looks for, in its order: a single file comes before an index of
// shards, and safetensors before PyTorch's format.
inline constexpr const char* kWeightsFiles[] = {"model.safetensors", "model.safetensors.index.json",
                                                "pytorch_model.bin",
                                                "pytorch_model.bin.index.json"};

inline constexpr char kAnyWeightsFile[] = "model.safetensors, pytorch_model.bin or index of either";

inline constexpr char kAdapterConfig[] = "adapter_config.json";

// Whether a weights file of this name lists shards, and holds no tensors itself.
inline bool IsIndex(std::string_view name) { return name.ends_with(".json"); }

// Fails if `folder` holds a PEFT adapter, which transformers would apply to the weights.
absl::Status CheckNoAdapter(const std::filesystem::path& folder);

// The files that may hold the weights of the model in `folder`; the first that exists is used. They
// are kWeightsFiles, unless config.json names a single one in `transformers_weights`.
absl::StatusOr<std::vector<std::string>> ListWeightsCandidates(const std::filesystem::path& folder);

// The names of each shard's tensors, by the shard's file name.
using ShardIndex = std::map<std::string, std::vector<std::string>>;

// Reads an index such as model.safetensors.index.json. Every shard must lie beside it.
absl::StatusOr<ShardIndex> ReadShardIndex(const std::filesystem::path& path);

}  // namespace kvrelay
