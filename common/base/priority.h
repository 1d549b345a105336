#pragma once

namespace kvrelay {

// The range of priorities that a request or an API key may have. Lower values are served first.
inline constexpr int kMaxPriority = 1000;
inline constexpr int kMinPriority = -kMaxPriority;

}  // namespace kvrelay
