#pragma once

#include <absl/status/statusor.h>

#include <atomic>
#include <string>
#include <string_view>

#include "common/grammar/limits.h"

namespace kvrelay {

// Runs kvrelay-grammar on `input` and returns the serialised grammar. xgrammar cannot be cancelled,
// and its time, memory and stack have no bounds, so only a process of its own can hold it to
// `limits`. The process is gone when this returns, which is soon after `cancelled` is set.
absl::StatusOr<std::string> RunGrammarChild(std::string_view input, const GrammarLimits& limits,
                                            const std::atomic<bool>& cancelled);

}  // namespace kvrelay
