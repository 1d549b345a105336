// Integer arithmetic for cutting work into pieces.
#pragma once

#include <algorithm>

namespace kvrelay {

constexpr int DivideUp(int count, int unit) { return (count + unit - 1) / unit; }
constexpr int RoundUp(int count, int unit) { return DivideUp(count, unit) * unit; }
constexpr int RoundDown(int count, int unit) { return count / unit * unit; }

// The integers [begin, end).
struct Range {
  int begin = 0;
  int end = 0;

  int size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  bool operator==(const Range&) const = default;
};

// Cuts [0, count) into consecutive parts whose sizes differ by at most one.
class EvenSplit {
 public:
  EvenSplit(int count, int num_parts)
      : num_parts_(num_parts), base_size_(count / num_parts), num_larger_(count % num_parts) {}

  // As few parts as possible. `count` is positive.
  static EvenSplit AtMost(int count, int max_size) { return {count, DivideUp(count, max_size)}; }

  int num_parts() const { return num_parts_; }
  int begin(int part) const { return part * base_size_ + std::min(part, num_larger_); }
  Range operator[](int part) const { return {begin(part), begin(part + 1)}; }

 private:
  int num_parts_;
  int base_size_;
  int num_larger_;
};

}  // namespace kvrelay
