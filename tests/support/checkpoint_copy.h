#pragma once

#include <absl/functional/function_ref.h>

#include <map>
#include <string>
#include <string_view>

#include "common/format/safetensors.h"
#include "tests/support/files.h"

namespace kvrelay::test {

using Tensors = std::map<std::string, Tensor>;

// A safetensors file of a JSON header and the data that follows it.
std::string SafetensorsFile(std::string_view header, std::string_view data);

// A copy of tests/data/models/<name> to edit or damage.
class CheckpointCopy : public TempDir {
 public:
  explicit CheckpointCopy(std::string_view name);

  // Sets the members of the JSON object `members` in config.json, nulls too.
  void SetConfig(std::string_view members) const;

  // Replaces the weights files, and any index, by one model.safetensors of the edited tensors.
  void EditTensors(absl::FunctionRef<void(Tensors&)> edit) const;
};

}  // namespace kvrelay::test
