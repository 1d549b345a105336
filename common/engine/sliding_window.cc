#include "common/engine/sliding_window.h"

#include <algorithm>

#include "common/base/units.h"

namespace kvrelay {
namespace {

// The first window page that the sequence needs when it has `num_slots`.
int FirstWindowPage(const Sequence& sequence, int num_slots, const EngineLimits& limits) {
  return std::clamp(num_slots - limits.window_size, 0, sequence.first_kept_slot) / limits.page_size;
}

// A prompt holds the same number from its admission on, since one that is being exported could not
// be preempted if it ran short.
int CountWindowPages(const Sequence& sequence, const EngineLimits& limits) {
  return limits.KeepingWindowFrom(sequence.first_kept_slot, sequence.size()).max_window_pages();
}

}  // namespace

void SlideWindow(const Sequence& sequence, int num_slots, const EngineLimits& limits,
                 PageTable& table) {
  if (limits.window_size == 0) return;
  // Unconfirmed tokens may be taken back, and the last of the others may be run again, except
  // in an export.
  const int num_final = std::min(num_slots, sequence.size() - sequence.num_unconfirmed);
  const int first = FirstWindowPage(sequence, num_final - (sequence.is_export() ? 0 : 1), limits);
  const int pass_end = num_slots + limits.prefill_chunk;
  table.window().ReleaseBefore(first);
  table.window().Want(first, pass_end >= sequence.num_wanted_slots()
                                 ? WindowTable::kAll  // Drafts may follow.
                                 : std::max<int>(first + CountWindowPages(sequence, limits),
                                                 CeilDiv(pass_end, limits.page_size)));
}

int AimWindow(const Sequence& sequence, int end, int margin, const EngineLimits& limits,
              PageTable& table) {
  if (limits.window_size == 0) return 0;
  const int first = FirstWindowPage(sequence, end - margin, limits);
  table.window().Want(first, first + CountWindowPages(sequence, limits));
  return first * limits.page_size;
}

}  // namespace kvrelay
