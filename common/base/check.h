#pragma once

namespace kvrelay {

[[noreturn]] void CheckFailed(const char* condition, const char* file, int line);

}  // namespace kvrelay

// Aborts, in every build, when one of our own invariants is broken. Never for users' input.
#define KVRELAY_CHECK(condition) \
  ((condition) ? void() : ::kvrelay::CheckFailed(#condition, __FILE__, __LINE__))
