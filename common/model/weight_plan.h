#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "common/format/shape.h"
#include "common/model/model_sizes.h"
#include "common/model/weight_cut.h"
#include "kernels/backend.h"

namespace kvrelay {

// A tensor that a module needs from the checkpoint.
struct WantedTensor {
  std::string name;  // Without any of ModuleNames::optional_prefixes.
  Shape shape;       // As stored.
};

// Asks for some tensors to be stacked, by rows, into one matrix or one vector on a back end.
struct WeightRequest {
  // The kind decides how --weights quantises it.
  enum class Kind { kVector, kProjection, kRouter, kTokenTable, kPositionTable };

  Kind kind = Kind::kVector;
  std::vector<WantedTensor> tensors;
  // Where the result goes: `vector` for kVector, and `matrix` for the other kinds.
  std::unique_ptr<Matrix>* matrix = nullptr;
  std::unique_ptr<Buffer>* vector = nullptr;
  float offset = 0;         // Added to each element of a vector.
  bool transposed = false;  // Whether a matrix is stored as [inputs, outputs].
  bool is_expert = false;   // Whether it is for the experts, each of which gets only some tokens.
  // Unless 0, the first tensor's rows alternate between two projections in runs of this many. The
  // first of the two stays in front, and the second is stacked after all other tensors.
  int alternating_rows = 0;
  std::vector<float>* host_vector = nullptr;  // Takes the place of `vector`, in host memory.
  WeightCut cut = {};
  int owner = kOutputOwner;
};

// Collects the weights that a decoder's modules ask for as they are constructed. Nothing is read
// until the whole plan has been checked against the checkpoint. A request points into its module,
// so a module must not move.
class WeightPlan {
 public:
  // Later requests belong to `owner`, and `scope` is put before their tensors' names.
  void BeginPart(int owner, std::string scope = "") {
    owner_ = owner;
    scope_ = std::move(scope);
  }

  void Add(WeightRequest request) {
    request.owner = owner_;
    for (WantedTensor& tensor : request.tensors) tensor.name.insert(0, scope_);
    requests_.push_back(std::move(request));
  }

  const std::vector<WeightRequest>& requests() const { return requests_; }

 private:
  int owner_ = kOutputOwner;
  std::string scope_;
  std::vector<WeightRequest> requests_;
};

}  // namespace kvrelay
