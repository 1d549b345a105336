// Which of LongRoPE's two sets of factors a sequence's KV is computed with.
//
// As in transformers, a sequence takes the short factors while it fits the model's original
// context, and the long ones for all its tokens once it is longer. KV that has the wrong set is
// computed again. For other models nothing here has any effect.
#pragma once

#include <limits>
#include <optional>
#include <span>

#include "common/base/token.h"
#include "common/kv/snapshot.h"
#include "common/model/model.h"

namespace kvrelay {

struct GenerationRequest;
struct Sequence;

// The provenance that the track's KV gets by being computed again with the other factors, or
// nothing if it is to keep those that it has.
std::optional<Provenance> SwitchFactors(const Sequence& track, int original_context);

// That of the KV which a request gets if it only loads the snapshot.
Provenance ProvenanceWhenLoaded(const Snapshot& snapshot, const ModelInfo& model);

// The tokens that may follow the request's prompt before it would need long factors that it cannot
// get, as its history holds embeddings or unknown ids. Negative if the prompt is past that point.
inline constexpr int kNoFactorLimit = std::numeric_limits<int>::max();
int RoomWithItsFactors(const GenerationRequest& request, const ModelInfo& model);

}  // namespace kvrelay
