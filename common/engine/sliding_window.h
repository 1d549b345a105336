// Which window pages a sequence holds, in a model with a sliding window. It releases those behind
// its window, and gets those ahead a chunk at a time. For other models these functions do nothing.
#pragma once

#include "common/engine/limits.h"
#include "common/engine/sequence.h"

namespace kvrelay {

// Moves the window of `table` to where the sequence has `num_slots`, and is about to compute more.
// The table's next Reserve() provides the window pages for that.
void SlideWindow(const Sequence& sequence, int num_slots, const EngineLimits& limits,
                 PageTable& table);

// The same for a transfer that is to bring the slots up to `end`. It leaves out the window pages
// that would be behind the window by then, but for a `margin` of slots. Returns the first slot that
// it must write in those layers. The table keeps the window pages that it has.
int AimWindow(const Sequence& sequence, int end, int margin, const EngineLimits& limits,
              PageTable& table);

}  // namespace kvrelay
