#include "common/model/checkpoint.h"

#include <algorithm>

#include "common/base/file.h"
#include "common/base/status.h"
#include "common/format/gguf/header.h"
#include "common/format/torch/torch_file.h"
#include "common/format/weights_files.h"
#include "common/model/quantized/find_modules.h"

namespace kvrelay {
namespace {

namespace fs = std::filesystem;

bool IsTorchFile(const fs::path& file) {
  const fs::path extension = file.extension();
  return extension == ".bin" || extension == ".pt" || extension == ".pth";
}

absl::Status CheckFormat(const fs::path& file) {
  const fs::path extension = file.extension();
  for (const char* other : {".h5", ".msgpack", ".onnx"}) {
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
    if (it->path().filename() == "training_args.bin") continue;  // It holds no weights.
    const bool may_be_weights = IsTorchFile(it->path()) || gguf::IsGgufName(it->path().string());
    if (it->path().extension() == ".safetensors" || (candidate.empty() && may_be_weights)) {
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

// The index, or the single weights file, that transformers would load from `folder`.
absl::StatusOr<fs::path> ChooseInFolder(const fs::path& folder) {
  KVRELAY_RETURN_IF_ERROR(CheckNoAdapter(folder));
  KVRELAY_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListWeightsCandidates(folder));
  for (const std::string& name : names) {
    if (IsPresent(folder / name)) return folder / name;
  }
  if (names.size() > 1) return ExplainMissingWeights(folder);
  return Error(absl::StatusCode::kNotFound, folder.string(), " has no ", names[0],
               ", which its config.json names in transformers_weights; fetch it again");
}

// The index that lists `file` as a shard, or else the file itself.
fs::path FindIndexOf(const fs::path& file) {
  for (const char* name : kWeightsFiles) {
    if (!IsIndex(name)) continue;
    const fs::path index_path = file.parent_path() / name;
    const absl::StatusOr<ShardIndex> index = ReadShardIndex(index_path);
    if (index.ok() && index->contains(file.filename().string())) return index_path;
  }
  return file;
}

}  // namespace

absl::StatusOr<Checkpoint> Checkpoint::Open(const fs::path& path) {
  std::error_code error;
  const bool is_folder = fs::is_directory(path, error);
  KVRELAY_ASSIGN_OR_RETURN(const fs::path entry,
                           is_folder ? ChooseInFolder(path) : FindIndexOf(path));
  Checkpoint checkpoint;
  KVRELAY_RETURN_IF_ERROR(IsIndex(entry.string())
                              ? checkpoint.AddShards(entry, is_folder ? path : path.parent_path())
                              : checkpoint.AddFile(entry, {}));
  return checkpoint;
}

absl::Status Checkpoint::JoinQuantized(const QuantizationScheme& scheme) {
  KVRELAY_ASSIGN_OR_RETURN(quantized_, TakeQuantizedModules(scheme, tensors_));
  return absl::OkStatus();
}

std::vector<std::string> Checkpoint::Names() const {
  std::vector<std::string> names;
  names.reserve(tensors_.size() + quantized_.size());
  for (const auto& [name, tensor] : tensors_) names.push_back(name);
  for (const auto& [name, module] : quantized_) names.push_back(name);
  std::ranges::sort(names);
  return names;
}

TensorInfo Checkpoint::Info(const std::string& name) const {
  if (const auto module = quantized_.find(name); module != quantized_.end()) {
    return module->second.Info();
  }
  const Tensor& tensor = tensors_.at(name);
  return {{tensor.dtype, tensor.FloatType()}, tensor.shape};
}

std::string_view Checkpoint::ReadRows(const std::string& name, int64_t first_row,
                                      int64_t num_rows) const {
  if (num_rows == 0) return {};
  const std::string_view bytes = tensors_.at(name).bytes;
  const int64_t row_bytes = std::ssize(bytes) / Info(name).num_rows();
  return bytes.substr(first_row * row_bytes, num_rows * row_bytes);
}

QuantizedRows Checkpoint::OpenQuantized(const std::string& name) const {
  return quantized_.at(name).Open();
}

std::vector<std::string_view> Checkpoint::StoredBytes(const std::string& name) const {
  return quantized_.at(name).StoredBytes();
}

absl::Status Checkpoint::CheckUnchanged() const { return CheckNotWritten(files_); }

void Checkpoint::ReleasePages() const {
  for (const MappedFile& file : files_) file.ReleasePages();
}

absl::StatusOr<std::map<std::string, Tensor>> Checkpoint::Parse(const fs::path& path,
                                                                std::string_view contents) {
  if (contents.starts_with("GGUF")) {
    return InvalidArgument(
        "it is a GGUF file; give it, or a link to it, a name that ends in .gguf");
  }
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
  tensors_.merge(*parsed);  // A name that is already taken stays in `parsed`.
  if (!parsed->empty()) {
    return InvalidArgument("tensor ", parsed->begin()->first, " is in ", path.string(),
                           " and in another shard; the files come from different checkpoints");
  }
  return absl::OkStatus();
}

absl::Status Checkpoint::AddShards(const fs::path& index_path, const fs::path& folder) {
  KVRELAY_ASSIGN_OR_RETURN(const ShardIndex index, ReadShardIndex(index_path));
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
