#include "common/format/positions.h"

#include <algorithm>

#include "common/base/status.h"

namespace kvrelay {

absl::StatusOr<Positions> Positions::FromRuns(std::span<const Run> runs, int next_position) {
  Positions positions;
  int slot = 0;
  const auto add = [&](Run run) {
    const int lowest = positions.At(slot);
    if (run.first < lowest || run.first > kMaxPosition - run.count) {
      return InvalidArgument("positions must ascend and stay within ", kMaxPosition, ", but token ",
                             slot, " is at ", run.first, ", where ", lowest, " or more was due");
    }
    positions.Set(slot, run.first);
    slot += run.count;
    return absl::OkStatus();
  };
  for (const Run run : runs) {
    if (run.count < 1) return InvalidArgument("a run of positions has a count of ", run.count);
    KVRELAY_RETURN_IF_ERROR(add(run));
  }
  KVRELAY_RETURN_IF_ERROR(add({next_position, 0}));
  return positions;
}

int Positions::At(int slot) const {
  const auto next = std::ranges::upper_bound(jumps_, slot, {}, &Jump::slot);
  return next == jumps_.begin() ? slot : next[-1].position + (slot - next[-1].slot);
}

std::vector<Positions::Run> Positions::Runs(int num_slots) const {
  std::vector<Run> runs;
  int slot = 0;
  const auto end_run = [&](int end) {
    if (end > slot) runs.push_back({At(slot), end - slot});
    slot = end;
  };
  for (const Jump& jump : jumps_) end_run(std::min(jump.slot, num_slots));
  end_run(num_slots);
  return runs;
}

void Positions::Set(int slot, int position) {
  if (At(slot) != position) jumps_.push_back({slot, position});
}

void Positions::Truncate(int num_slots) {
  std::erase_if(jumps_, [&](const Jump& jump) { return jump.slot >= num_slots; });
}

}  // namespace kvrelay
