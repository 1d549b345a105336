#include "common/engine/snapshot_points.h"

#include <algorithm>
#include <bit>

#include "common/base/units.h"

namespace kvrelay {
namespace {

// A snapshot copies the state, which costs about as much as a token's recurrence.
constexpr int kRollingTokens = 32;
constexpr int kMinIntervalTokens = 256;

}  // namespace

SnapshotPoints SnapshotPoints::ForInput(int num_tokens, bool generates,
                                        const EngineLimits& limits) {
  const int end = generates ? std::max(0, num_tokens - kPromptTailTokens) : num_tokens;
  return {.prompt = end - end % limits.page_size, .output = num_tokens};
}

SnapshotKind SnapshotPoints::KindAt(int num_tokens, const EngineLimits& limits) const {
  if (num_tokens % limits.page_size != 0) return SnapshotKind::kNone;
  const int64_t num_pages = num_tokens / limits.page_size;
  // At this interval, the snapshots take at most half as much memory as the pages between them.
  const int64_t interval = std::max<int64_t>(std::bit_ceil(2U * limits.pages_per_state()),
                                             CeilDiv(kMinIntervalTokens, limits.page_size));
  if (num_tokens == prompt || num_tokens == branch || num_pages % interval == 0) {
    return SnapshotKind::kLasting;
  }
  const bool rolls =
      num_tokens > output && num_pages % CeilDiv(kRollingTokens, limits.page_size) == 0;
  return rolls ? SnapshotKind::kRolling : SnapshotKind::kNone;
}

}  // namespace kvrelay
