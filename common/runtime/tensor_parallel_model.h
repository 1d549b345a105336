#pragma once

#include <memory>

#include "common/model/model.h"
#include "common/model/weight_loader.h"

namespace kvrelay {

// Returns the Model that runs all ranks in step, each from a thread of its own. `backend` has the
// first rank, and `split` names the others. Its pool must come from CreateKvStore() for that split.
// Reserve() must come before any pass: freeing memory waits for the devices, which would be waiting
// for the rank that frees it.
//
// If a rank fails in a pass, the others would wait for it for ever. So this logs the cause and ends
// the process. A rank that merely hangs makes the pass hang, which is for the caller to notice.
std::unique_ptr<Model> PlaceRanks(LoadedRanks loaded, Backend& backend, const ModelSplit& split);

}  // namespace kvrelay
