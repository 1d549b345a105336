#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <list>
#include <map>
#include <string>
#include <vector>

#include "common/format/mapped_file.h"
#include "common/format/safetensors.h"

namespace kvrelay {

// The tensors of a checkpoint, in one file or in the shards that an index lists, as safetensors or
// as PyTorch saves them. Owns the memory that they point into.
class Checkpoint {
 public:
  // `path` is a folder, a weights file or an index. A shard stands for the index that lists it.
  static absl::StatusOr<Checkpoint> Open(const std::filesystem::path& path);

  const std::map<std::string, Tensor>& tensors() const { return tensors_; }

  // DATA_LOSS if a file has been written to since Open(). Ask after reading tensors, and before
  // trusting what was read.
  absl::Status CheckUnchanged() const;

  // Stops what has been read so far from counting as resident memory.
  void ReleasePages() const;

 private:
  // The file must hold at least the tensors `listed`.
  absl::Status AddFile(const std::filesystem::path& path, const std::vector<std::string>& listed);
  absl::Status AddShards(const std::filesystem::path& index_path,
                         const std::filesystem::path& folder);
  absl::StatusOr<std::map<std::string, Tensor>> Parse(const std::filesystem::path& path,
                                                      std::string_view contents);

  std::vector<MappedFile> files_;
  std::list<std::string> copies_;  // of tensors that no file has row by row
  std::map<std::string, Tensor> tensors_;
};

}  // namespace kvrelay
