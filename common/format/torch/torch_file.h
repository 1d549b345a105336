// What torch.save writes for a state dict: a zip archive or, before PyTorch 1.6, a run of pickles.
// In both, a pickle describes each tensor as a strided view of a storage that lies outside it.
#pragma once

#include <absl/status/statusor.h>

#include <list>
#include <map>
#include <string>
#include <string_view>

#include "common/format/safetensors.h"

namespace kvrelay {

struct TorchFile {
  std::map<std::string, Tensor> tensors;
  // The tensors that are not stored row by row, rearranged. At most twice the size of the file.
  std::list<std::string> copies;
};

// The tensors point into `file` or into the copies, and may overlap. Runs nothing that the file
// names; pickle.h has the bounds.
absl::StatusOr<TorchFile> ParseTorchFile(std::string_view file);

}  // namespace kvrelay
