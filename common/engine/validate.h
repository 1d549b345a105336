// The one validator of requests, whichever way they arrive. An error names the field.
#pragma once

#include <absl/status/status.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "common/engine/limits.h"
#include "common/engine/request.h"
#include "common/model/model.h"

namespace kvrelay {

inline constexpr int kMaxChoices = 128;
inline constexpr int kMaxStops = 256;  // of each kind
inline constexpr int kMaxStopStringBytes = 1024;
inline constexpr int kMaxStopSequenceTokens = 64;
inline constexpr int kMaxRequestIdBytes = 128;
inline constexpr int kMaxWindowedOutput = 1 << 24;  // tokens
inline constexpr int kMaxLogitBias = 100;
// In a reply that is not streamed, over all prompts and choices. Holding one takes about 10 bytes.
inline constexpr int kMaxReplyEntries = 1 << 24;
// Of output that a stream's reader has not taken yet.
inline constexpr int kMaxUnreadBytes = 64 << 20;

absl::Status ValidateTokens(std::string_view field, std::span<const Token> tokens, int vocab_size);

// Whether a sequence of `num_tokens` is within the context and the pool.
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
absl::Status ValidateStopSizes(const StopParams& stop);

// A reply's entries are its tokens, the logprob of each, and the likeliest tokens listed for each.
int EntriesPerToken(std::optional<int> num_logprobs);
// A token whose text is unusually long counts as several.
int64_t EntriesOf(const ChoiceStep& step);
absl::Status ValidateReplySize(int64_t num_entries);
// The end of a stream that is past kMaxUnreadBytes.
absl::Status ReaderTooSlow();

absl::Status ValidatePriority(int priority);
absl::Status ValidateWindow(const Window& window);

// Fails for a model whose keys cannot be turned. `purpose` says who asks.
absl::Status RequireRope(const ModelInfo& model, std::string_view purpose);

absl::Status ValidateRequest(const GenerationRequest& request, const EngineLimits& limits,
                             const ModelInfo& model);

// The most tokens that a choice of a valid request can get.
int RoomForOutput(const GenerationRequest& request, const EngineLimits& limits,
                  const ModelInfo& model);

}  // namespace kvrelay
