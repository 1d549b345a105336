#include "common/model/checkpoint.h"

#include <algorithm>

#include "common/base/file.h"
#include "common/base/json.h"
#include "common/base/log.h"
#include "common/base/status.h"
#include "common/model/torch/torch_file.h"
#include "common/model/weights_files.h"

namespace kvrelay {
namespace {

namespace fs = std::filesystem;

// The names of each shard's tensors, by the shard's file name.
using Index = std::map<std::string, std::vector<std::string>>;

bool IsTorchFile(const fs::path& file) {
  const fs::path extension = file.extension();
  return extension == ".bin" || extension == ".pt" || extension == ".pth";
}

absl::Status CheckFormat(const fs::path& file) {
  const fs::path extension = file.extension();
  for (const char* other : {".gguf", ".h5", ".msgpack", ".onnx"}) {
    if (extension != other) continue;
    return Unimplemented(file.string(), ": weights in ", other,
                         " files are not supported; use the model's safetensors release, or save "
                         "it again with transformers");
  }
  return absl::OkStatus();
}

absl::Status ExplainMissingWeights(const fs::path& folder) {
  const std::string missing = Cat(folder.string(), " has no ", kAnyWeightsFile);
  absl::Status other_format;
  fs::path candidate;
  std::error_code error;
  for (fs::directory_iterator it(folder, error), end; !error && it != end; it.increment(error)) {
    if (it->path().filename() == "training_args.bin") continue;  // the trainer's settings
    if (it->path().extension() == ".safetensors" ||
        (candidate.empty() && IsTorchFile(it->path()))) {
      candidate = it->path().filename();
    }
    other_format.Update(CheckFormat(it->path()));
  }
  if (!candidate.empty()) {
    return Error(absl::StatusCode::kNotFound, missing, "; if ", candidate.string(),
                 " holds the whole model, name that file instead of the folder");
  }
  return other_format.ok() ? absl::NotFoundError(missing) : other_format;
}

absl::StatusOr<Index> ReadIndex(const fs::path& path) {
  KVRELAY_ASSIGN_OR_RETURN(const Json json, ReadJsonObject(path));
  const Json* weight_map = FindMember(json, "weight_map");
  if (!weight_map || !weight_map->is_object()) {
    return InvalidArgument(path.string(), " is not an index of weights: it has no weight_map");
  }
  Index index;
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

// Saving a sharded model again as one file may remove the shards and leave their index.
bool HasLeftoverIndex(const fs::path& folder, const WeightsFiles& names) {
  if (!IsPresent(folder / names.single)) return false;
  const absl::StatusOr<Index> index = ReadIndex(folder / names.index);
  return index.ok() && std::ranges::none_of(*index, [&](const auto& shard) {
           return IsPresent(folder / shard.first);
         });
}

// The index, or the single weights file, that `path` stands for.
absl::StatusOr<fs::path> FindEntryFile(const fs::path& path) {
  std::error_code error;
  if (!fs::is_directory(path, error)) {
    for (const WeightsFiles& names : kWeightsFiles) {
      const fs::path index_path = path.parent_path() / names.index;
      const absl::StatusOr<Index> index = ReadIndex(index_path);
      if (index.ok() && index->contains(path.filename().string())) return index_path;
    }
    return path;
  }
  for (const WeightsFiles& names : kWeightsFiles) {
    if (IsPresent(path / names.index) && !HasLeftoverIndex(path, names)) return path / names.index;
    if (IsPresent(path / names.single)) return path / names.single;
  }
  return ExplainMissingWeights(path);
}

}  // namespace

absl::StatusOr<Checkpoint> Checkpoint::Open(const fs::path& path) {
  KVRELAY_ASSIGN_OR_RETURN(const fs::path entry, FindEntryFile(path));
  Checkpoint checkpoint;
  KVRELAY_RETURN_IF_ERROR(entry.extension() == ".json" ? checkpoint.AddShards(entry)
                                                       : checkpoint.AddFile(entry, {}));
  return checkpoint;
}

void Checkpoint::ReleasePages() const {
  for (const MappedFile& file : files_) file.ReleasePages();
}

absl::StatusOr<std::map<std::string, Tensor>> Checkpoint::Parse(const fs::path& path,
                                                                std::string_view contents) {
  if (IsTorchFile(path)) {
    KVRELAY_ASSIGN_OR_RETURN(TorchFile parsed, ParseTorchFile(contents));
    copies_.splice(copies_.end(), parsed.copies);
    return std::move(parsed.tensors);
  }
  KVRELAY_ASSIGN_OR_RETURN(Safetensors parsed, ParseSafetensors(contents));
  return std::move(parsed.tensors);
}

absl::Status Checkpoint::AddFile(const fs::path& path, const std::vector<std::string>& listed) {
  KVRELAY_RETURN_IF_ERROR(CheckFormat(path));
  KVRELAY_ASSIGN_OR_RETURN(MappedFile file, MappedFile::Open(path));
  absl::StatusOr<std::map<std::string, Tensor>> parsed = Parse(path, file.contents());
  if (!parsed.ok()) return Annotate(parsed.status(), path.string());
  for (const std::string& name : listed) {
    if (!parsed->contains(name)) {
      return InvalidArgument(path.string(), " lacks tensor ", name, ", which the index puts there");
    }
  }
  files_.push_back(std::move(file));
  tensors_.merge(*parsed);  // leaves behind the names that are taken
  if (!parsed->empty()) {
    return InvalidArgument("tensor ", parsed->begin()->first, " is in ", path.string(),
                           " and in another shard; the files come from different checkpoints");
  }
  return absl::OkStatus();
}

absl::Status Checkpoint::AddShards(const fs::path& index_path) {
  KVRELAY_ASSIGN_OR_RETURN(const Index index, ReadIndex(index_path));
  const fs::path folder = index_path.parent_path();
  for (const WeightsFiles& names : kWeightsFiles) {
    if (index_path.filename() == names.index && !index.contains(names.single) &&
        IsPresent(folder / names.single)) {
      LogWarning("ignoring ", names.single, ", which ", index_path.string(), " does not list");
    }
  }
  for (const auto& [shard, listed] : index) {
    if (!IsPresent(folder / shard)) {
      return Error(absl::StatusCode::kNotFound, index_path.string(), " lists the shard ", shard,
                   ", which is missing; fetch it again");
    }
    KVRELAY_RETURN_IF_ERROR(AddFile(folder / shard, listed));
  }
  return absl::OkStatus();
}

}  // namespace kvrelay
