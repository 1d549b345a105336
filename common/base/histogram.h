#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "common/base/clock.h"

namespace kvrelay {

// Counts of values by size. A plain value, so that a snapshot of one is a copy.
struct Histogram {
  using Bounds = std::array<double, 17>;

  static constexpr Bounds kSeconds = {0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5,
                                      1,     2.5,    5,     10,   25,    50,   100, 250};
  static constexpr Bounds kCounts = {1,   2,    4,    8,    16,   32,    64,    128,  256,
                                     512, 1024, 2048, 4096, 8192, 16384, 32768, 65536};

  void Add(double value) {
    ++counts[std::ranges::lower_bound(*bounds, value) - bounds->begin()];
    sum += value;
  }
  void Add(Duration duration) { Add(ToSeconds(duration)); }

  const Bounds* bounds = &kSeconds;
  // Of those up to each bound and above the one before, and then of the rest.
  std::array<int64_t, Bounds().size() + 1> counts{};
  double sum = 0;
};

}  // namespace kvrelay
