#pragma once

#include <span>

#include "kernels/backend.h"

namespace kvrelay {

// Consecutive slots that are written to consecutive slots.
struct SlotMove {
  int from;
  int to;
  int count;
  bool turns;  // whether their positions change
};

// Takes a slot's keys from one position to another. Whatever magnitude RoPE gave them, they keep.
struct KeyTurn {
  int from_position;
  int to_position;
};

// What an edit writes to a sequence's pages. New pages may be old ones: every slot is read as it
// was before. Slots that do not turn keep every byte; the others go through f32.
struct KvRewrite {
  std::span<const PageId> old_pages;
  std::span<const PageId> new_pages;
  std::span<const SlotMove> moves;
  // The first slots come from the host instead, and turn.
  int num_given = 0;
  std::span<const float> given;  // [layer][keys, values][num_given, num_heads, head_dim]
  // For each given slot, and then each slot of each move that turns.
  std::span<const KeyTurn> turns;
  const AttentionSpec& attention;
};

}  // namespace kvrelay
