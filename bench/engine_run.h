#pragma once

#include <absl/status/statusor.h>

#include "common/engine/engine.h"

namespace kvrelay {

struct Workload {
  int num_prompt_tokens = 512;  // In each sequence.
  int num_new_tokens = 128;     // The number of decode steps.
  int batch_size = 1;
  bool is_forked = false;  // The batch grows from one prompt, and shares its pages.

  int num_prompts() const { return is_forked ? 1 : batch_size; }
};

struct Rates {
  double prefill_tokens_per_s = 0;
  double decode_tokens_per_s = 0;
};

// Steps `engine` on this thread through random prompts that no cache has seen, and then, once all
// of them are computed, through decoding. The pool must hold all the sequences at once, and have
// a page more than its prompt needs for each.
absl::StatusOr<Rates> RunWorkload(Engine& engine, const Workload& workload);

}  // namespace kvrelay
