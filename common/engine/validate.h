// The one validator of requests, whichever way they arrive. An error names the field.
#pragma once

#include <absl/status/status.h>

#include <span>
#include <string_view>

#include "common/engine/limits.h"
#include "common/engine/request.h"

namespace kvrelay {

inline constexpr int kMaxChoices = 128;
inline constexpr int kMaxLogprobs = 20;
inline constexpr int kMaxStops = 256;  // of each kind
inline constexpr int kMaxStopStringBytes = 1024;
inline constexpr int kMaxStopSequenceTokens = 64;
inline constexpr int kMaxRequestIdBytes = 128;

absl::Status ValidateTokens(std::string_view field, std::span<const Token> tokens, int vocab_size);

// Whether a sequence of `num_tokens` is within the context and the pool.
absl::Status ValidateLength(int64_t num_tokens, const EngineLimits& limits);

// Ids are written to logs, so they must be short and printable.
absl::Status ValidateRequestId(std::string_view id);

absl::Status ValidateRequest(const GenerationRequest& request, const EngineLimits& limits);

}  // namespace kvrelay
