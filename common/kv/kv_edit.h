// Edits, which take slots out of a sequence.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "common/base/token.h"
#include "common/format/positions.h"

namespace kvrelay {

// What becomes of the gaps that an edit leaves between positions.
enum class Gaps {
  kKeep,       // every slot keeps its position
  kCompact,    // the slots get the positions from 0 on
  kMoveSinks,  // the first kept range moves up to just before the second
};

struct KvEdit {
  std::vector<SlotRange> kept;  // ascending; any may be empty
  Gaps gaps = Gaps::kKeep;

  // The tokens of the kept slots.
  std::vector<Token> Select(std::span<const Token> tokens) const {
    std::vector<Token> selected;
    for (const auto [begin, end] : kept) {
      selected.insert(selected.end(), tokens.begin() + begin, tokens.begin() + end);
    }
    return selected;
  }
};

// A sliding window with attention sinks. It counts in frames of `frame_tokens`, and keeps the first
// `num_sink_frames` of a sequence and the last `num_recent_frames`.
struct Window {
  int num_sink_frames = 0;
  int num_recent_frames = 0;
  int frame_tokens = 16;

  int64_t num_sink_slots() const { return int64_t{num_sink_frames} * frame_tokens; }
  int64_t capacity() const { return num_sink_slots() + int64_t{num_recent_frames} * frame_tokens; }

  // The whole frames between the two parts of a sequence of `num_slots`. Its last frame counts as a
  // recent one even if it is unfinished.
  SlotRange Outside(int num_slots) const {
    const int64_t num_frames = (int64_t{num_slots} + frame_tokens - 1) / frame_tokens;
    const int64_t begin = std::min<int64_t>(num_sink_slots(), num_slots);
    const int64_t end = (num_frames - num_recent_frames) * frame_tokens;
    return {static_cast<int>(begin), static_cast<int>(std::clamp<int64_t>(end, begin, num_slots))};
  }
};

// The edit that takes `removed` out of a sequence of `num_slots`.
inline KvEdit Removal(SlotRange removed, int num_slots, Gaps gaps) {
  return {{{0, removed.begin}, {removed.end, num_slots}}, gaps};
}

}  // namespace kvrelay
