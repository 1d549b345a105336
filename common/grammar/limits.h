#pragma once

#include <cstdint>

namespace kvrelay {

// Masks are made on the engine's thread, where a slow one delays every request. They may take this
// much CPU time on average, and a run of them may exceed that by the allowance.
inline constexpr int kMaxMillisecondsPerMask = 10;
inline constexpr int kMaskAllowanceMilliseconds = 500;

// docs/structured-output.md states these and the above.
struct GrammarLimits {
  int64_t max_constraint_bytes = 1 << 20;

  // For compiling one constraint.
  int max_cpu_seconds = 10;
  int max_elapsed_seconds = 60;  // It runs at a low priority, so a busy machine can starve it.
  int64_t max_memory_bytes = int64_t{1} << 30;
  int64_t max_compiled_bytes = 64 << 20;  // As serialised.

  // Compilations that run at once, and requests that wait for one. A tenant may have half of each.
  int max_running = 4;
  int max_waiting = 1024;

  int64_t max_cache_bytes = 256 << 20;
};

}  // namespace kvrelay
