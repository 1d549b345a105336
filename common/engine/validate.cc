#include "common/engine/validate.h"

#include <algorithm>
#include <cmath>

#include "common/base/status.h"

namespace kvrelay {
namespace {

// NaN fails every comparison, so a condition that states what is allowed refuses it too.
template <typename T>
absl::Status Require(bool is_allowed, std::string_view field, T value, std::string_view allowed) {
  if (is_allowed) return absl::OkStatus();
  return InvalidArgument(field, " must be ", allowed, ", not ", value);
}

template <typename T>
absl::Status RequireRange(std::string_view field, T value, int low, int high) {
  if (value >= static_cast<T>(low) && value <= static_cast<T>(high)) return absl::OkStatus();
  return Require(false, field, value, Cat("from ", low, " to ", high));
}

absl::Status ValidateSampling(const SamplingParams& p, int vocab_size) {
  absl::Status status;  // keeps the first failure
  status.Update(Require(p.temperature >= 0 && std::isfinite(p.temperature), "temperature",
                        p.temperature, "0 or more"));
  status.Update(Require(p.top_p > 0 && p.top_p <= 1, "top_p", p.top_p, "above 0 and at most 1"));
  status.Update(Require(p.top_k >= -1, "top_k", p.top_k, "positive, or 0 or -1 for no limit"));
  status.Update(RequireRange("min_p", p.min_p, 0, 1));
  status.Update(Require(p.repetition_penalty > 0 && std::isfinite(p.repetition_penalty),
                        "repetition_penalty", p.repetition_penalty, "above 0"));
  status.Update(RequireRange("presence_penalty", p.presence_penalty, -2, 2));
  status.Update(RequireRange("frequency_penalty", p.frequency_penalty, -2, 2));
  for (const auto& [token, bias] : p.logit_bias) {
    KVRELAY_RETURN_IF_ERROR(ValidateTokens("logit_bias", {&token, 1}, vocab_size));
    KVRELAY_RETURN_IF_ERROR(RequireRange("a logit_bias value", bias, -100, 100));
  }
  return status;
}

absl::Status ValidateStops(const StopParams& p, int vocab_size) {
  absl::Status status;
  status.Update(Require(p.max_tokens >= 1, "max_tokens", p.max_tokens, "at least 1"));
  status.Update(Require(p.min_tokens >= 0 && p.min_tokens <= p.max_tokens, "min_tokens",
                        p.min_tokens, "from 0 to max_tokens"));
  status.Update(RequireRange("the number of stop strings", p.strings.size(), 0, kMaxStops));
  status.Update(RequireRange("the number of stop_token_ids", p.tokens.size(), 0, kMaxStops));
  status.Update(
      RequireRange("the number of stop_token_sequences", p.sequences.size(), 0, kMaxStops));
  status.Update(ValidateTokens("stop_token_ids", p.tokens, vocab_size));
  KVRELAY_RETURN_IF_ERROR(status);
  for (const std::string& text : p.strings) {
    status.Update(RequireRange("the bytes in a stop string", text.size(), 1, kMaxStopStringBytes));
  }
  for (const std::vector<Token>& sequence : p.sequences) {
    status.Update(RequireRange("the length of each of stop_token_sequences", sequence.size(), 1,
                               kMaxStopSequenceTokens));
    status.Update(ValidateTokens("stop_token_sequences", sequence, vocab_size));
  }
  return status;
}

absl::Status ValidateFit(const GenerationRequest& request, const EngineLimits& limits) {
  const int64_t num_tokens = std::ssize(request.prompt);
  if (num_tokens == 0) return InvalidArgument("the prompt is empty; it needs at least one token");
  const int num_new = std::max(1, request.stop.min_tokens);
  if (const absl::Status fit = ValidateLength(num_tokens + num_new, limits); !fit.ok()) {
    return Annotate(fit, Cat("the prompt has ", num_tokens, " tokens and needs room for ", num_new,
                             request.stop.min_tokens > 1 ? " more (min_tokens)" : " more"));
  }
  const int64_t num_pages = num_tokens / limits.page_size + request.num_choices;
  if (num_pages > limits.num_pages) {
    return InvalidArgument("n = ", request.num_choices, " needs at least ", num_pages,
                           " KV pages for this prompt, and the pool has ", limits.num_pages,
                           "; lower n or raise --kv-memory");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ValidateTokens(std::string_view field, std::span<const Token> tokens, int vocab_size) {
  for (const Token token : tokens) {
    if (token < 0 || token >= vocab_size) {
      return InvalidArgument(field, " holds token id ", token,
                             ", but the model's ids run from 0 to ", vocab_size - 1);
    }
  }
  return absl::OkStatus();
}

absl::Status ValidateLength(int64_t num_tokens, const EngineLimits& limits) {
  if (num_tokens > limits.max_context) {
    return InvalidArgument(num_tokens, " tokens exceed the context limit of ", limits.max_context,
                           " (--max-context, or the model's own)");
  }
  if (num_tokens > limits.max_tokens()) {
    return InvalidArgument(num_tokens, " tokens exceed the KV pool, which holds ",
                           limits.max_tokens(), "; raise --kv-memory");
  }
  return absl::OkStatus();
}

absl::Status ValidateRequestId(std::string_view id) {
  const auto is_printable = [](char c) { return c >= ' ' && c <= '~'; };
  if (id.size() <= kMaxRequestIdBytes && std::ranges::all_of(id, is_printable)) {
    return absl::OkStatus();
  }
  return InvalidArgument("request_id must be at most ", kMaxRequestIdBytes,
                         " printable ASCII characters");
}

absl::Status ValidateRequest(const GenerationRequest& request, const EngineLimits& limits) {
  KVRELAY_RETURN_IF_ERROR(ValidateRequestId(request.id));
  KVRELAY_RETURN_IF_ERROR(RequireRange("n", request.num_choices, 1, kMaxChoices));
  KVRELAY_RETURN_IF_ERROR(
      RequireRange("logprobs", request.num_logprobs.value_or(0), 0, kMaxLogprobs));
  KVRELAY_RETURN_IF_ERROR(ValidateSampling(request.sampling, limits.vocab_size));
  KVRELAY_RETURN_IF_ERROR(ValidateStops(request.stop, limits.vocab_size));
  KVRELAY_RETURN_IF_ERROR(ValidateTokens("the prompt", request.prompt, limits.vocab_size));
  return ValidateFit(request, limits);
}

}  // namespace kvrelay
