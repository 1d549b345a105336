#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <utility>

#include "common/format/positions.h"

namespace kvrelay {

// The work that this worker has assigned to one worker and that is not done yet, in tokens times
// layers. A worker's own report lags a step behind, so the prompts of a burst would all find it
// idle.
using BookedWork = std::atomic<int64_t>;

// A part of a BookedWork, which shrinks as the work is done and is gone with this object.
// Thread-safe.
class Booking {
 public:
  Booking(std::shared_ptr<BookedWork> total, SlotRange positions, int num_layers)
      : total_(std::move(total)), positions_(positions), num_layers_(num_layers) {
    NoteProgress(positions.begin);
  }
  Booking(const Booking&) = delete;
  ~Booking() { NoteProgress(positions_.end); }

  void NoteProgress(int position) {
    const int64_t left =
        int64_t{positions_.end - std::max(position, positions_.begin)} * num_layers_;
    *total_ += left - left_.exchange(left);
  }

 private:
  const std::shared_ptr<BookedWork> total_;
  const SlotRange positions_;
  const int num_layers_;
  std::atomic<int64_t> left_ = 0;
};

}  // namespace kvrelay
