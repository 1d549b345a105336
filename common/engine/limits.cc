#include "common/engine/limits.h"

#include <algorithm>

#include "common/base/units.h"

namespace kvrelay {

int EngineLimits::max_window_pages() const {
  const int64_t num_slots = int64_t{window_size} + std::max(prefill_chunk, window_margin() + 1);
  // Slots that start within a page may reach into one page more.
  return static_cast<int>(CeilDiv(std::max<int64_t>(num_slots, num_kept_slots), page_size)) + 1;
}

EngineLimits EngineLimits::KeepingWindowFrom(int first_slot, int num_tokens) const {
  EngineLimits limits = *this;
  if (window_size > 0) limits.num_kept_slots = std::max(0, num_tokens - first_slot);
  return limits;
}

int EngineLimits::max_tokens() const {
  int64_t longest = num_pages - pages_per_state();
  // Behind the window, a page takes only its own shares.
  if (window_size > 0 && longest > max_window_pages()) {
    longest = max_window_pages() +
              (longest - max_window_pages()) * PoolShares::kWholePage / shares.page();
  }
  return static_cast<int>(std::min<int64_t>(max_context, longest * page_size));
}

}  // namespace kvrelay
