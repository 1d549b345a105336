#include "common/model/checkpoint.h"

#include "common/base/json.h"
#include "common/base/log.h"
#include "common/base/status.h"

namespace kvrelay {
namespace {

namespace fs = std::filesystem;

constexpr char kWeightsName[] = "model.safetensors";
constexpr char kIndexName[] = "model.safetensors.index.json";

// The names of each shard's tensors, by the shard's file name.
using Index = std::map<std::string, std::vector<std::string>>;

// True for a broken link too, so that opening it reports the cause.
bool IsPresent(const fs::path& path) {
  std::error_code error;
  return fs::exists(fs::symlink_status(path, error));
}

absl::Status CheckFormat(const fs::path& file) {
  const fs::path extension = file.extension();
  for (const char* other : {".bin", ".pt", ".pth", ".gguf", ".h5", ".msgpack", ".onnx"}) {
    if (extension != other) continue;
    return Unimplemented(file.string(), ": weights in ", other,
                         " files are not supported; use the model's safetensors release, or save "
                         "it again with transformers");
  }
  return absl::OkStatus();
}

absl::Status ExplainMissingWeights(const fs::path& folder) {
  const std::string missing = Cat(folder.string(), " has no ", kWeightsName, " or ", kIndexName);
  absl::Status other_format;
  std::error_code error;
  for (fs::directory_iterator it(folder, error), end; !error && it != end; it.increment(error)) {
    if (it->path().extension() == ".safetensors") {
      return Error(absl::StatusCode::kNotFound, missing, "; if ", it->path().filename().string(),
                   " holds the whole model, name that file instead of the folder");
    }
    other_format.Update(CheckFormat(it->path()));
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

// The index, or the single weights file, that `path` stands for.
absl::StatusOr<fs::path> FindEntryFile(const fs::path& path) {
  std::error_code error;
  if (!fs::is_directory(path, error)) {
    const fs::path index_path = path.parent_path() / kIndexName;
    const absl::StatusOr<Index> index = ReadIndex(index_path);
    return index.ok() && index->contains(path.filename().string()) ? index_path : path;
  }
  if (IsPresent(path / kIndexName)) return path / kIndexName;
  if (IsPresent(path / kWeightsName)) return path / kWeightsName;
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

absl::Status Checkpoint::AddFile(const fs::path& path, const std::vector<std::string>& listed) {
  KVRELAY_RETURN_IF_ERROR(CheckFormat(path));
  KVRELAY_ASSIGN_OR_RETURN(MappedFile file, MappedFile::Open(path));
  absl::StatusOr<Safetensors> parsed = ParseSafetensors(file.contents());
  if (!parsed.ok()) return Annotate(parsed.status(), path.string());
  for (const std::string& name : listed) {
    if (!parsed->tensors.contains(name)) {
      return InvalidArgument(path.string(), " lacks tensor ", name, ", which the index puts there");
    }
  }
  files_.push_back(std::move(file));
  tensors_.merge(parsed->tensors);  // leaves behind the names that are taken
  if (!parsed->tensors.empty()) {
    return InvalidArgument("tensor ", parsed->tensors.begin()->first, " is in ", path.string(),
                           " and in another shard; the files come from different checkpoints");
  }
  return absl::OkStatus();
}

absl::Status Checkpoint::AddShards(const fs::path& index_path) {
  KVRELAY_ASSIGN_OR_RETURN(const Index index, ReadIndex(index_path));
  const fs::path folder = index_path.parent_path();
  if (!index.contains(kWeightsName) && IsPresent(folder / kWeightsName)) {
    LogWarning("ignoring ", kWeightsName, ", which ", index_path.string(), " does not list");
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
