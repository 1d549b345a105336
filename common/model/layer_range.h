#pragma once

#include <algorithm>
#include <limits>

namespace kvrelay {

// The layers [begin, end) of a model. By default, all of them.
struct LayerRange {
  static constexpr int kPastLast = std::numeric_limits<int>::max();

  int begin = 0;
  int end = kPastLast;  // A range that includes the model's last layer always has this value.

  bool has_first() const { return begin == 0; }
  bool has_last() const { return end == kPastLast; }
  bool is_all() const { return has_first() && has_last(); }
  bool Contains(int layer) const { return begin <= layer && layer < end; }
  // The fraction of a model's `num_layers` that are in the range.
  double ShareOf(int num_layers) const {
    return static_cast<double>(std::min(end, num_layers) - begin) / num_layers;
  }
  bool operator==(const LayerRange&) const = default;
};

}  // namespace kvrelay
