#pragma once

#include <cstdio>

#include "common/base/clock.h"

namespace kvrelay {

// Reports how far calibration has come: as a bar if `out` is a terminal, and otherwise as
// occasional log lines. It is silent about a calibration that is over in a moment. Not thread-safe.
class CalibrationProgress {
 public:
  explicit CalibrationProgress(std::FILE* out, TimePoint start = Clock::now());
  CalibrationProgress(const CalibrationProgress&) = delete;
  CalibrationProgress& operator=(const CalibrationProgress&) = delete;
  // Ends the bar's line.
  ~CalibrationProgress();

  // `share` rises from 0 to 1.
  void Update(double share, TimePoint now = Clock::now());

 private:
  std::FILE* const out_;
  const bool is_terminal_;
  const TimePoint start_;
  TimePoint next_report_;
  bool has_reported_ = false;
};

}  // namespace kvrelay
