#pragma once

#include <absl/status/statusor.h>

#include <map>
#include <string>

#include "common/model/config.h"
#include "common/model/weight_plan.h"
#include "common/model/weight_source.h"

namespace kvrelay {

// Maps the names that a decoder's modules use to the names in a WeightSource, which may have a
// prefix, and leaves out the tensors that are not the decoder's weights.
class TensorNames {
 public:
  // `source` must outlive the result. Fails if two tensors stand for one weight.
  static absl::StatusOr<TensorNames> Find(const WeightSource& source, const ModuleNames& names);

  // Tied weights may be saved under the head's name, the embedding's, or both. This keeps only the
  // embedding's name and returns true, unless the two tensors differ. In that case transformers
  // uses both, and so do we.
  bool TieHead(const ModuleNames& names);

  // Checks that the plan asks for exactly these tensors, with their shapes, and that all are
  // floats.
  absl::Status CheckAgainst(const WeightPlan& plan) const;

  const std::string& InSource(const std::string& name) const { return source_names_.at(name); }

 private:
  explicit TensorNames(const WeightSource& source) : source_(&source) {}

  absl::Status Check(const WantedTensor& wanted) const;
  bool AreEqual(const std::string& a, const std::string& b) const;

  const WeightSource* source_;
  std::map<std::string, std::string> source_names_;
};

}  // namespace kvrelay
