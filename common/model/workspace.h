#pragma once

#include <memory>

#include "common/model/cache_kernels.h"
#include "kernels/backend.h"
#include "kernels/collectives.h"
#include "kernels/scratch_rows.h"

namespace kvrelay {

// What the layers [first_layer, end_layer) of a decoder need to run on the back end that holds
// their weights. The layers run one after another, so they share the scratch memory.
// ActivationBytes() in common/worker/memory.cc must count every buffer here.
//
// A module asks its matrices for the types of its wide activations. So they are 16-bit only where
// the weights are on a GPU, and are not f32 there.
struct Workspace {
  Backend& backend;
  const int first_layer;
  const int end_layer;
  CacheKernels caches;                         // Plan them before each pass.
  const std::unique_ptr<ExpertMixer> experts;  // It numbers these layers from 0.
  const std::unique_ptr<Buffer> ones;  // The weights of a norm of values. Null without such norms.
  Collectives* const collectives = nullptr;  // Null unless the decoder is one of several ranks.

  ScratchRows normalized{backend};  // The input of a product, or the output of a branch.
  ScratchRows qkv{backend};         // A TokenMixer's first projection.
  ScratchRows attended{backend};
  ScratchRows expanded{backend};  // A dense MLP's wide activations, or the experts' result.
  ScratchRows expert_scores{backend};
  ScratchRows shared{backend};  // The result of the dense MLP beside the experts.

  // The type for a branch's result, given the output_type() of its last projection. The result is
  // added to the f32 residual stream, so it is worth rounding only to halve the ranks' traffic.
  DType BranchType(DType output_type) const {
    return collectives != nullptr ? output_type : DType::kF32;
  }

  // Makes a whole of the result of a projection whose inputs the ranks have divided.
  void SumOverRanks(Rows part) const {
    if (collectives != nullptr) collectives->AllReduce(part);
  }
};

}  // namespace kvrelay
