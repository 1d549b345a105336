#pragma once

#include <cstdint>
#include <limits>

#include "common/base/clock.h"
#include "common/kv/pool_shares.h"

namespace kvrelay {

// The target for the time between a stream's tokens, which PromptPacer keeps. By default there is
// none.
struct TokenGap {
  bool is_relative = false;  // The target follows the time of a step without prompts.
  Duration fixed{};          // Otherwise, this is the target, unless it is zero.

  bool is_off() const { return !is_relative && fixed == Duration(); }
};

// How much one step may hold.
struct StepBudget {
  // The sequences in a step. Apart from those, as many may be importing.
  int max_batch = 64;
  // The prompt tokens in a step. A sequence that lacks a single token does not count.
  int prefill_chunk = 256;
  TokenGap token_gap;
};

// A chat's prompt ends in a few tokens, such as "<think>", that its next turn leaves out.
inline constexpr int kPromptTailTokens = 8;

// The fixed sizes that a request must fit.
struct EngineLimits {
  int vocab_size = 0;
  int max_context = 0;
  int page_size = 0;
  int num_pages = 0;
  int original_context = std::numeric_limits<int>::max();  // See ModelInfo::original_context().
  int num_layers = 1;
  PoolShares shares = {};
  // For a model with a sliding window: its size, the most tokens that a pass adds to it, and how
  // many of its last slots a sequence keeps even if they are behind it.
  int window_size = 0;
  int prefill_chunk = 0;
  int num_kept_slots = 0;

  int pages_per_state() const { return shares.state / PoolShares::kWholePage; }

  // A hand-off brings this many slots more than the window. Then a prefix hit for the same prompt,
  // or for the chat's next turn, which end a little earlier, still find their window pages.
  int window_margin() const { return page_size + kPromptTailTokens; }
  // The most window pages that a sequence needs at one time.
  int max_window_pages() const;
  // The limits for a sequence of `num_tokens` that keeps its window pages from `first_slot` on.
  EngineLimits KeepingWindowFrom(int first_slot, int num_tokens) const;
  EngineLimits KeepingAllPages() const { return KeepingWindowFrom(0, max_context); }

  // The longest sequence, prompt and output together.
  int max_tokens() const;
};

}  // namespace kvrelay
