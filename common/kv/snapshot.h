// KV that outlives a request, and what must be known about it besides its bytes.
#pragma once

#include <limits>
#include <memory>
#include <vector>

#include "common/base/token.h"
#include "common/format/positions.h"

namespace kvrelay {

// The first slots of a sequence as they were before a window first moved them. Every move starts
// from these, so rounding errors do not add up.
struct Sinks {
  int num_slots = 0;
  Positions positions;
  std::vector<float> kv;  // [layer][keys, values][num_slots, num_heads, head_dim]
};

// How a sequence's KV departs from what its tokens alone would give.
struct Provenance {
  static constexpr int kAll = std::numeric_limits<int>::max();

  // The leading slots that can be recomputed from their tokens. With kAll, later ones can be too.
  int num_derived = kAll;
  // The leading slots that no edit has touched, or kAll. Imported KV may be that, and is not
  // derived.
  int num_unedited = kAll;
  Positions positions;
  std::shared_ptr<const Sinks> sinks;
  // Whether all its KV was computed with LongRoPE's long factors. See rope_factors.h.
  bool has_long_factors = false;

  bool is_derived() const { return num_derived == kAll; }

  // Forgets the slots from `num_slots` on, and any gap before them.
  void Truncate(int num_slots) {
    positions.Truncate(num_slots);
    if (num_slots <= num_derived) num_derived = kAll;
    if (num_slots <= num_unedited) num_unedited = kAll;
    if (sinks && num_slots < sinks->num_slots) sinks.reset();
  }
};

// The inputs that stand where a prompt has kNoToken.
struct Embeddings {
  std::vector<int> indices;   // into the prompt, ascending
  std::vector<float> values;  // [indices.size(), hidden_size]
};

// See SessionKvCache. The handle may be copied and dropped on any thread, but must not outlive its
// engine.
class SessionKv;
using KvHandle = std::shared_ptr<SessionKv>;

// A sequence at rest: each token has its KV. Nothing that is done to a copy changes it.
struct Snapshot {
  std::vector<Token> tokens;
  Provenance provenance;
  KvHandle kv;  // may be null if the tokens determine it

  int size() const { return static_cast<int>(tokens.size()); }
  // Whether its KV could be dropped and computed again.
  bool can_be_rebuilt() const { return provenance.num_derived >= size(); }
};

}  // namespace kvrelay
