#include "common/format/weights_files.h"

#include <algorithm>
#include <iterator>

#include "common/base/file.h"
#include "common/base/json.h"
#include "common/base/status.h"

namespace kvrelay {

namespace fs = std::filesystem;

absl::Status CheckNoAdapter(const fs::path& folder) {
  if (!IsPresent(folder / kAdapterConfig)) return absl::OkStatus();
  return Unimplemented((folder / kAdapterConfig).string(),
                       " describes a PEFT adapter, which transformers would apply and kvrelay "
                       "cannot; merge it with merge_and_unload() and save the result in a new "
                       "folder, or name a weights file to serve the base model alone");
}

absl::StatusOr<std::vector<std::string>> ListWeightsCandidates(const fs::path& folder) {
  const fs::path config_path = folder / "config.json";
  const absl::StatusOr<Json> config = ReadJsonObject(config_path);
  // A missing or malformed config is reported later, when the architecture is read from it.
  const Json* value = config.ok() ? FindMember(*config, "transformers_weights") : nullptr;
  if (!value) return std::vector<std::string>(std::begin(kWeightsFiles), std::end(kWeightsFiles));

  const auto refuse = [&](std::string_view reason) {
    return InvalidArgument(config_path.string(), ": transformers_weights is ",
                           value->is_primitive() ? value->dump() : Cat("an ", value->type_name()),
                           ", but ", reason);
  };
  if (!value->is_string()) return refuse("it must be a string");
  const std::string name = value->get<std::string>();
  if (!name.ends_with(".safetensors") && !name.ends_with(".safetensors.index.json")) {
    return refuse("it must name a safetensors file or an index of them");
  }
  const fs::path path = name;
  if (path.is_absolute() || std::find(path.begin(), path.end(), "..") != path.end()) {
    return refuse("it must name a file inside the model's folder");
  }
  return std::vector<std::string>{name};
}

absl::StatusOr<ShardIndex> ReadShardIndex(const fs::path& path) {
  KVRELAY_ASSIGN_OR_RETURN(const Json json, ReadJsonObject(path));
  const Json* weight_map = FindMember(json, "weight_map");
  if (!weight_map || !weight_map->is_object()) {
    return InvalidArgument(path.string(), " is not an index of weights: it has no weight_map");
  }
  ShardIndex index;
  for (const auto& [tensor, value] : weight_map->items()) {
    const std::string shard = value.is_string() ? value.get<std::string>() : "";
    if (shard.empty() || fs::path(shard).has_parent_path()) {
      return InvalidArgument(path.string(), ": the shard of tensor ", tensor,
                             " must be the name of a file beside the index");
    }
    index[shard].push_back(tensor);
  }
  return index;
}

}  // namespace kvrelay
