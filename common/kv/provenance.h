#pragma once

#include <algorithm>
#include <limits>
#include <memory>
#include <span>
#include <vector>

#include "common/base/token.h"
#include "common/format/positions.h"

namespace kvrelay {

// The attention sinks of a window: the first slots of a sequence, as they were before the window
// first moved them. Every move starts from this copy, so that rounding errors do not add up.
struct Sinks {
  int num_slots = 0;
  Positions positions;
  std::vector<float> kv;  // [layer][keys, values][num_slots, num_heads, head_dim]
};

// Where a sequence's KV came from. This type alone decides whether KV may be shared through the
// prefix cache, and whether it may be dropped and computed again. Others only tell it what has
// happened to the KV.
struct Provenance {
  static constexpr int kAll = std::numeric_limits<int>::max();

  // The number of leading slots that are derived: their tokens determine them. With kAll, slots
  // that are yet to come will be derived too.
  int num_derived = kAll;
  // The number of leading slots that no edit has touched, or kAll. Imported KV may be unedited,
  // but is never derived.
  int num_unedited = kAll;
  Positions positions;
  std::shared_ptr<const Sinks> sinks;
  // Whether all of the KV was computed with LongRoPE's long factors.
  bool has_long_factors = false;
  // Whether the pages may hold other bits than this worker would compute: a peer uploaded them,
  // other numerics made them, or they were swapped in. Computing the KV again clears this, so it
  // is not stored with a session.
  bool is_foreign = false;
  // Whether only some layers are computed here, because other workers compute the rest.
  bool lacks_layers = false;

  // The provenance of KV from a state dict. Nobody has checked that its tokens would give that KV.
  static Provenance OfImport(Positions positions, bool is_edited, bool has_long_factors);

  bool is_derived() const { return num_derived == kAll; }
  // Whether the first `num_slots` may be dropped, and computed again from their tokens.
  bool CanRebuild(int num_slots) const { return num_slots <= num_derived; }
  // How many of the first `num_slots` may be taken from the prefix cache.
  int NumMatchable(int num_slots) const { return std::min(num_slots, num_derived); }
  // How many of the first `num_slots` may enter the prefix cache.
  int NumShareable(int num_slots) const {
    return is_foreign || lacks_layers ? 0 : NumMatchable(num_slots);
  }

  // Notes that the input of `slot` is an embedding, and not a token.
  void NoteEmbeddingAt(int slot) { num_derived = std::min(num_derived, slot); }
  // Lowers a peer's claim about `tokens`: no slot is derived from the first unknown token or
  // shifted position on.
  void LimitTo(std::span<const Token> tokens);
  // Forgets the slots from `num_slots` on, and any gap before them.
  void Truncate(int num_slots);
};

}  // namespace kvrelay
