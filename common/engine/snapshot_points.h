#pragma once

#include <limits>

#include "common/engine/limits.h"
#include "common/kv/state_table.h"

namespace kvrelay {

// The positions at which one sequence of a hybrid leaves a snapshot of its state in the prefix
// cache. A later request, a pop or a preempted choice can start only from one of those, but a
// snapshot is as large as the pages of a thousand tokens or more. So they are taken where a restart
// is likely.
struct SnapshotPoints {
  int prompt = 0;  // Near the end of the input, for the same prompt or the chat's next turn.
  int branch = 0;  // Where it parts from the cached prefixes. Others will part there too.
  int output =
      std::numeric_limits<int>::max();  // After this, a rolling snapshot follows the output.

  static SnapshotPoints ForInput(int num_tokens, bool generates, const EngineLimits& limits);

  // Besides those points, there are snapshots at regular intervals, which bound what is recomputed.
  SnapshotKind KindAt(int num_tokens, const EngineLimits& limits) const;
};

}  // namespace kvrelay
