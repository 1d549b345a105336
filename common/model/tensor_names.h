#pragma once

#include <absl/status/statusor.h>

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/model/config.h"
#include "common/model/weight_plan.h"
#include "common/model/weight_source.h"

namespace kvrelay {

// Gives the tensors of a WeightSource under the names that a decoder's modules use. It removes
// prefixes, replaces aliases, takes stacked experts apart, and leaves out the tensors that are not
// the decoder's weights.
class TensorNames {
 public:
  // `source` must outlive the result. Fails if two tensors stand for one weight.
  static absl::StatusOr<TensorNames> Find(const WeightSource& source, const ModuleNames& names);

  // Tied weights may be saved under the head's name, the embedding's, or both. This keeps only the
  // embedding's name and returns true, unless the two tensors differ. In that case transformers
  // uses both, and so do we.
  bool TieHead(const ModuleNames& names);

  // Checks that the plan asks for exactly these tensors, with their shapes, in encodings that
  // the kernels read.
  absl::Status CheckAgainst(const WeightPlan& plan) const;

  // These take a name that a checked plan asks for, and are otherwise as in WeightSource.
  TensorInfo Info(const std::string& name) const;
  std::string_view Read(const std::string& name) const;
  QuantizedRows OpenQuantized(const std::string& name) const;
  std::vector<std::string_view> StoredBytes(const std::string& name) const;  // Of floats too.

 private:
  // A tensor of the source, or one of the equal parts of an expert's matrix in a stack.
  struct Place {
    std::string source_name;
    std::optional<int> expert = std::nullopt;
    int part = 0;
    int num_parts = 1;
  };

  explicit TensorNames(const WeightSource& source) : source_(&source) {}

  // Returns the names and places of what a tensor of the source holds.
  std::map<std::string, Place> Unstack(const std::string& name, const std::string& source_name,
                                       const ModuleNames& names) const;
  absl::Status Check(const WeightRequest& request, const WantedTensor& wanted) const;
  bool IsPlaceholderBias(const std::string& name) const;

  const WeightSource* source_;
  std::map<std::string, Place> places_;
};

}  // namespace kvrelay
