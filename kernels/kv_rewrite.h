// An edit of a sequence's KV: which slots move, and which keys get a new position.
#pragma once

#include <span>

#include "kernels/attention_spec.h"
#include "kernels/kv_store.h"
#include "kernels/views.h"

namespace kvrelay {

// Copies the slots [from, from + count) to [to, to + count).
struct SlotMove {
  int from;
  int to;
  int count;
  bool rotates;  // Whether their positions change, so that their keys must be rotated.
};

// Rotates one slot's keys from one position to another. Their RoPE magnitude is unchanged.
struct KeyRotation {
  int from_position;
  int to_position;
};

// What an edit writes to a sequence's pages. The new pages may overlap the old ones, because every
// slot is read before any is written. Slots that are not rotated keep every byte; the others are
// converted to f32 and back.
struct KvRewrite {
  std::span<const PageId> old_pages;
  std::span<const PageId> new_pages;
  std::span<const SlotMove> moves;
  // The first `num_given` new slots are filled from `given`, in host memory, and are rotated.
  int num_given = 0;
  std::span<const float> given;  // [layer][keys, values][num_given, num_heads, head_dim]
  // One entry for each given slot, and then one for each slot of each move that rotates.
  std::span<const KeyRotation> rotations;
  const AttentionSpec& attention;
};

}  // namespace kvrelay
