#pragma once

#include <memory>

#include "kernels/backend.h"
#include "kernels/scratch_rows.h"

namespace kvrelay {

// What the layers [first_layer, end_layer) of a decoder need to run on the back end that holds
// their weights. The layers run one after another, so they share the scratch memory.
// ActivationBytes() in common/worker/memory.cc must count every buffer here.
struct Workspace {
  Backend& backend;
  const int first_layer;
  const int end_layer;
  // It numbers these layers from 0, as their KvStore does. Plan it before each pass.
  const std::unique_ptr<Attention> attention;
  const std::unique_ptr<ExpertMixer> experts;  // It numbers the layers in the same way.

  ScratchRows normalized{backend};  // The input of a product, or the output of a branch.
  ScratchRows qkv{backend};
  ScratchRows attended{backend};
  ScratchRows expanded{backend};  // A dense MLP's wide activations, or the experts' result.
  ScratchRows expert_scores{backend};
};

}  // namespace kvrelay
