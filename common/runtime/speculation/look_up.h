#pragma once

#include "common/runtime/speculation/draft_state.h"

namespace kvrelay {

// Prompt look-up: finds earlier places where the sequence's last tokens occurred, and puts what
// followed them into `state.looked_up`. A longer match is trusted more, by a measure that each
// sequence learns for itself. Text that the sequence's grammar forces goes in first, so that a
// match which agrees with it carries on from its end.
void LookUpDrafts(const DraftRequest& request, DraftState& state);

}  // namespace kvrelay
