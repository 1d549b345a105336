// The one validator of requests, whichever way they arrive. An error names the field.
#pragma once

#include <absl/status/status.h>

#include <cstdint>
#include <span>
#include <string_view>

#include "common/engine/limits.h"
#include "common/engine/request.h"
#include "common/model/model.h"

namespace kvrelay {

inline constexpr int kMaxChoices = 128;
inline constexpr int kMaxStops = 256;  // For each kind of stop.
inline constexpr int kMaxStopSequenceTokens = 64;
inline constexpr int kMaxRequestIdBytes = 128;
inline constexpr int kMaxWindowedOutput = 1 << 24;  // In tokens.
inline constexpr int kMaxLogitBias = 100;

absl::Status ValidateTokens(std::string_view field, std::span<const Token> tokens, int vocab_size);

// Checks that a sequence of `num_tokens` is within the context and the pool.
absl::Status ValidateLength(int64_t num_tokens, const EngineLimits& limits);

// The error for any prompt that does not fit: INVALID_ARGUMENT, "prompt is too long: <why>".
// LangChain and LiteLLM look for these words, to shorten the conversation or try another model.
absl::Status PromptTooLong(std::string_view why);
// Still true after Annotate(), or after the status has crossed gRPC.
bool IsPromptTooLong(const absl::Status& status);

// Ids are written to logs, so they must be short and printable.
absl::Status ValidateRequestId(std::string_view id);

// Each kNoToken of `tokens` from `first` on must have a finite embedding, and nothing else may.
absl::Status ValidateInputs(std::span<const Token> tokens, int first, const Embeddings* embeddings,
                            const ModelInfo& model);

// The part of ValidateRequest() that bounds how many stops there are, and how long each is.
absl::Status ValidateStopSizes(const StopRules& stop);

absl::Status ValidatePriority(int priority);
absl::Status ValidateWindow(const Window& window);

// Fails for a model whose keys cannot be rotated to other positions. `purpose` starts the message.
absl::Status RequireRope(const ModelInfo& model, std::string_view purpose);
// Refuses a hybrid. `purpose` is something that takes tokens out of the middle of a sequence.
absl::Status RequireOnlyPages(const ModelInfo& model, std::string_view purpose);
// Checks that a hybrid's state after these tokens of a session can be computed again.
absl::Status RequireKnownTokens(std::span<const Token> tokens);

// The part of ValidateRequest() that does not depend on the input.
absl::Status ValidateGenerateTask(const GenerateTask& task, int vocab_size);

// Checks a request to generate, score, fill or edit. An edit's ranges are the caller's to check.
absl::Status ValidateRequest(const Request& request, const EngineLimits& limits,
                             const ModelInfo& model);

// The most tokens that a choice of a valid request can get.
int RoomForOutput(const Request& request, const EngineLimits& limits, const ModelInfo& model);

}  // namespace kvrelay
