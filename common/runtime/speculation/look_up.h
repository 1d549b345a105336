#pragma once

#include "common/runtime/speculation/draft_state.h"

namespace kvrelay {

// Renews the track's `looked_up` with what followed the earlier places that end as it does now. The
// longer the match, the more it is trusted, and each track measures for itself how far.
void LookUpDrafts(const DraftRequest& request);

}  // namespace kvrelay
