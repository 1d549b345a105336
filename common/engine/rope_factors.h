// Which of LongRoPE's two sets of factors a sequence's KV is computed with.
//
// As in transformers, a sequence takes the short factors while it fits the model's original
// context, and the long ones for all its tokens once it is longer. KV that has the wrong set is
// computed again. For other models nothing here has any effect.
#pragma once

#include <limits>
#include <optional>

#include "common/kv/snapshot.h"
#include "common/model/model.h"

namespace kvrelay {

struct Request;
struct Sequence;

// If the sequence's KV must be computed again with the other factors, returns the provenance that
// it will then have.
std::optional<Provenance> SwitchFactors(const Sequence& sequence, int original_context);

// The provenance of the KV that a FillTask over the whole snapshot gives.
Provenance ProvenanceWhenLoaded(const Snapshot& snapshot, const ModelInfo& model);

// A history with embeddings or unknown ids cannot be computed again, so it cannot change to the
// long factors. Returns how many tokens may follow the request's input before it would have to,
// which is negative if the input is past that point.
inline constexpr int kNoFactorLimit = std::numeric_limits<int>::max();
int RoomWithItsFactors(const Request& request, const ModelInfo& model);

}  // namespace kvrelay
