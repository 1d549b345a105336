#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "common/base/clock.h"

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

// The fixed sizes that a request must fit.
struct EngineLimits {
  int vocab_size = 0;
  int max_context = 0;
  int page_size = 0;
  int num_pages = 0;
  int original_context = std::numeric_limits<int>::max();  // See ModelInfo::original_context().
  int num_layers = 1;
  int pages_per_state = 0;  // What a hybrid's recurrent state counts as. 0 for other models.

  // The longest sequence, prompt and output together.
  int max_tokens() const {
    const int64_t num_slots = int64_t{num_pages - pages_per_state} * page_size;
    return static_cast<int>(std::min<int64_t>(max_context, num_slots));
  }
};

}  // namespace kvrelay
