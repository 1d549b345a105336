#pragma once

#include <absl/status/statusor.h>

#include <span>
#include <vector>

namespace kvrelay {

// Far enough below the largest int that adding a length cannot overflow.
inline constexpr int kMaxPosition = 1 << 30;

// The slots [begin, end).
struct SlotRange {
  int begin = 0;
  int end = 0;

  int size() const { return end - begin; }
  bool operator==(const SlotRange&) const = default;
};

// The position of each slot of a sequence, including slots that are yet to come. Positions count up
// from 0 by one, except where an edit has left a gap.
class Positions {
 public:
  struct Run {
    int first;
    int count;
  };

  // Fails unless the positions ascend, from 0 or later, to at most kMaxPosition.
  static absl::StatusOr<Positions> FromRuns(std::span<const Run> runs, int next_position);

  int At(int slot) const;
  // Whether each slot is its own position.
  bool is_plain() const { return jumps_.empty(); }

  // The positions of the first `num_slots`, as runs of consecutive ones.
  std::vector<Run> Runs(int num_slots) const;

  // Puts `slot` at `position`, with the later slots following it. Slots must be set in ascending
  // order.
  void Set(int slot, int position);
  // Makes the slots from `num_slots` on follow the one before them.
  void Truncate(int num_slots);

  bool operator==(const Positions&) const = default;

 private:
  struct Jump {
    int slot;
    int position;

    bool operator==(const Jump&) const = default;
  };

  std::vector<Jump> jumps_;
};

}  // namespace kvrelay
