#pragma once

#include "common/engine/speculation/drafter.h"

namespace kvrelay {

// Drafts what followed the earlier places in a sequence that end as it does now. The longer the
// match, the more it is trusted, and each track measures for itself how far.
class NgramDrafter final : public Drafter {
 public:
  void Propose(std::span<const DraftRequest> requests, const StepCosts* costs) override;
};

}  // namespace kvrelay
