#pragma once

#include <span>

#include "common/model/modules.h"
#include "common/model/workspace.h"

namespace kvrelay {

// The branch of a layer through which a token sees earlier ones: attention, or a recurrence. A pass
// calls Store(), Mix() and Output() in this order, and may stop after the first.
class TokenMixer {
 public:
  virtual ~TokenMixer() = default;

  // The score of each head's sink, if it has any. Call this once the weights are loaded.
  virtual std::span<const float> DownloadSinks(Backend& /*backend*/) const { return {}; }

  // Allocates the scratch memory for passes of up to `num_rows`.
  virtual void Reserve(Workspace& workspace, int num_rows) const = 0;

  // Projects `input`, and writes what later passes need to the cache. The rest stays in the
  // workspace.
  virtual void Store(Workspace& workspace, const BranchInput& input) const = 0;

  // Returns the heads' results, side by side.
  virtual Rows Mix(Workspace& workspace, int num_rows) const = 0;

  // Projects any rows of those results to the width of the residual stream.
  virtual void Output(Workspace& workspace, Rows mixed, WriteMode mode, Rows out) const = 0;

  // Beside f32, the type that Output() can write.
  virtual DType output_type() const = 0;
};

}  // namespace kvrelay
