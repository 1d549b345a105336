#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "common/model/mapped_file.h"
#include "common/model/safetensors.h"

namespace kvrelay {

// The tensors of a checkpoint, in one safetensors file or in the shards that an index lists.
// Owns the mappings that they point into.
class Checkpoint {
 public:
  // `path` is a folder, a weights file or an index. A shard stands for the index that lists it.
  static absl::StatusOr<Checkpoint> Open(const std::filesystem::path& path);

  const std::map<std::string, Tensor>& tensors() const { return tensors_; }

  // Stops what has been read so far from counting as resident memory.
  void ReleasePages() const;

 private:
  // The file must hold at least the tensors `listed`.
  absl::Status AddFile(const std::filesystem::path& path, const std::vector<std::string>& listed);
  absl::Status AddShards(const std::filesystem::path& index_path);

  std::vector<MappedFile> files_;
  std::map<std::string, Tensor> tensors_;
};

}  // namespace kvrelay
