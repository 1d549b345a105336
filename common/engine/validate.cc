#include "common/engine/validate.h"

#include <algorithm>
#include <cmath>

#include "common/base/status.h"
#include "common/base/units.h"
#include "common/engine/rope_factors.h"

namespace kvrelay {
namespace {

constexpr std::string_view kPromptTooLong = "prompt is too long: ";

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
    KVRELAY_RETURN_IF_ERROR(
        RequireRange("a logit_bias value", bias, -kMaxLogitBias, kMaxLogitBias));
  }
  return status;
}

absl::Status ValidateStops(const StopParams& p, int vocab_size) {
  absl::Status status;
  status.Update(Require(p.max_tokens >= 1, "max_tokens", p.max_tokens, "at least 1"));
  status.Update(Require(p.min_tokens >= 0 && p.min_tokens <= p.max_tokens, "min_tokens",
                        p.min_tokens, "from 0 to max_tokens"));
  status.Update(ValidateStopSizes(p));
  KVRELAY_RETURN_IF_ERROR(status);
  status.Update(ValidateTokens("stop_token_ids", p.tokens, vocab_size));
  for (const std::vector<Token>& sequence : p.sequences) {
    status.Update(ValidateTokens("stop_token_sequences", sequence, vocab_size));
  }
  return status;
}

// The positions that the prompt spans, its gaps included.
int SpanOf(const GenerationRequest& request, const ModelInfo& model) {
  const Positions positions = request.provenance().positions;
  return positions.At(std::ssize(request.prompt)) - (model.has_rope() ? positions.At(0) : 0);
}

absl::Status ValidateWindowedFit(const GenerationRequest& request, const EngineLimits& limits,
                                 const ModelInfo& model) {
  const Window& window = *request.window;
  KVRELAY_RETURN_IF_ERROR(RequireRope(model, "a window"));
  KVRELAY_RETURN_IF_ERROR(ValidateWindow(window));
  KVRELAY_RETURN_IF_ERROR(Require(window.num_recent_frames >= 1, "window.recent",
                                  window.num_recent_frames, "at least 1"));
  KVRELAY_RETURN_IF_ERROR(Annotate(ValidateLength(window.capacity(), limits), "the window"));
  if (const absl::Status fit = ValidateLength(request.num_history_tokens, limits); !fit.ok()) {
    return PromptTooLong(Cat("the session's ", fit.message()));
  }
  if (request.stop.max_tokens != StopParams().max_tokens) {
    KVRELAY_RETURN_IF_ERROR(
        RequireRange("with a window, max_tokens", request.stop.max_tokens, 1, kMaxWindowedOutput));
  }
  if (RoomForOutput(request, limits, model) >= std::max(1, request.stop.min_tokens)) {
    return absl::OkStatus();
  }
  return InvalidArgument("the output has no room for min_tokens, or its positions would pass ",
                         kMaxPosition, "; raise max_tokens, or compact the session");
}

absl::Status ValidateWholeFit(const GenerationRequest& request, const EngineLimits& limits,
                              const ModelInfo& model) {
  const int64_t num_tokens = std::ssize(request.prompt);
  const int num_new = request.samples ? std::max(1, request.stop.min_tokens) : 0;
  if (const absl::Status fit = ValidateLength(num_tokens + num_new, limits); !fit.ok()) {
    if (num_new == 0) return PromptTooLong(MessageOf(fit));
    return PromptTooLong(Cat("it has ", num_tokens, " tokens and needs room for ", num_new,
                             request.stop.min_tokens > 1 ? " more (min_tokens)" : " more", ", and ",
                             fit.message()));
  }
  const bool grows = num_new > 0 || num_tokens > request.num_history_tokens;
  if (const int span = SpanOf(request, model) + num_new; grows && span > limits.max_context) {
    return PromptTooLong(Cat("with the gaps that edits left, the tokens would span ", span,
                             " positions, and the context limit is ", limits.max_context,
                             "; compact or truncate the session"));
  }
  if (request.provenance().positions.At(num_tokens) + num_new > kMaxPosition) {
    return InvalidArgument("the positions would pass ", kMaxPosition, "; compact the session");
  }
  return absl::OkStatus();
}

absl::Status ValidateFit(const GenerationRequest& request, const EngineLimits& limits,
                         const ModelInfo& model) {
  int64_t num_tokens = std::ssize(request.prompt);
  if (num_tokens == 0 && request.samples) {
    return InvalidArgument("the prompt is empty; it needs at least one token");
  }
  KVRELAY_RETURN_IF_ERROR(request.window ? ValidateWindowedFit(request, limits, model)
                                         : ValidateWholeFit(request, limits, model));
  const int num_new = request.samples ? std::max(1, request.stop.min_tokens) : 0;
  if (RoomWithItsFactors(request, model) < num_new) {
    return PromptTooLong(
        Cat("past the model's original context of ", model.original_context(),
            " tokens, LongRoPE needs all KV computed again, and the session holds embeddings or "
            "tokens without ids; resend the whole prompt, or shorten the session"));
  }
  if (request.num_choices == 1) return absl::OkStatus();
  if (request.window) num_tokens = std::min(num_tokens, request.window->capacity() - 1);
  const int64_t num_pages = num_tokens / limits.page_size + request.num_choices;
  if (num_pages > limits.num_pages) {
    return InvalidArgument("n = ", request.num_choices, " needs at least ", num_pages,
                           " KV pages for this prompt, and the pool has ", limits.num_pages,
                           "; lower n or raise --kv-memory");
  }
  return absl::OkStatus();
}

absl::Status ValidateResumed(const GenerationRequest& request, int vocab_size) {
  if (request.resumed.empty()) return absl::OkStatus();
  if (std::ssize(request.resumed) != request.num_choices) {
    return InvalidArgument("resume has ", request.resumed.size(), " choices, and n is ",
                           request.num_choices);
  }
  for (const ResumedChoice& choice : request.resumed) {
    KVRELAY_RETURN_IF_ERROR(ValidateTokens("resume", choice.tokens, vocab_size));
    if (choice.has_finished && choice.tokens.empty()) {
      return InvalidArgument("resume has a finished choice without tokens");
    }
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

absl::Status PromptTooLong(std::string_view why) { return InvalidArgument(kPromptTooLong, why); }

bool IsPromptTooLong(const absl::Status& status) {
  return absl::IsInvalidArgument(status) &&
         MessageOf(status).find(kPromptTooLong) != std::string::npos;
}

absl::Status ValidateRequestId(std::string_view id) {
  const auto is_printable = [](char c) { return c >= ' ' && c <= '~'; };
  if (id.size() <= kMaxRequestIdBytes && std::ranges::all_of(id, is_printable)) {
    return absl::OkStatus();
  }
  return InvalidArgument("request_id must be at most ", kMaxRequestIdBytes,
                         " printable ASCII characters");
}

absl::Status ValidateInputs(std::span<const Token> tokens, int first, const Embeddings* embeddings,
                            const ModelInfo& model) {
  const Embeddings none;
  const auto& [indices, values] = embeddings ? *embeddings : none;
  auto embedded = indices.begin();
  for (int i = 0; i < std::ssize(tokens); ++i) {
    const bool has_embedding = embedded != indices.end() && *embedded == i;
    embedded += has_embedding ? 1 : 0;
    if (tokens[i] == kNoToken && (has_embedding || i < first)) continue;
    KVRELAY_RETURN_IF_ERROR(ValidateTokens("the prompt", tokens.subspan(i, 1), model.vocab_size));
  }
  if (values.size() != indices.size() * model.hidden_size) {
    return InvalidArgument("the embeddings hold ", values.size(), " values for ", indices.size(),
                           " tokens, but the model's hidden_size is ", model.hidden_size);
  }
  if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
    return InvalidArgument("the embeddings hold a value that is not finite");
  }
  return absl::OkStatus();
}

absl::Status ValidateStopSizes(const StopParams& stop) {
  absl::Status status;
  status.Update(RequireRange("the number of stop strings", stop.strings.size(), 0, kMaxStops));
  status.Update(RequireRange("the number of stop_token_ids", stop.tokens.size(), 0, kMaxStops));
  status.Update(
      RequireRange("the number of stop_token_sequences", stop.sequences.size(), 0, kMaxStops));
  KVRELAY_RETURN_IF_ERROR(status);
  for (const std::string& text : stop.strings) {
    status.Update(RequireRange("the bytes in a stop string", text.size(), 1, kMaxStopStringBytes));
  }
  for (const std::vector<Token>& sequence : stop.sequences) {
    status.Update(RequireRange("the length of each of stop_token_sequences", sequence.size(), 1,
                               kMaxStopSequenceTokens));
  }
  return status;
}

int EntriesPerToken(std::optional<int> num_logprobs) {
  return num_logprobs ? 2 + *num_logprobs : 1;
}

int64_t EntriesOf(const ChoiceStep& step) {
  constexpr int kTextBytesPerEntry = 16;
  std::optional<int> num_logprobs;
  if (step.logprobs) num_logprobs = static_cast<int>(step.logprobs->top.size());
  return std::max<int64_t>(EntriesPerToken(num_logprobs),
                           std::ssize(step.text) / kTextBytesPerEntry);
}

absl::Status ValidateReplySize(int64_t num_entries) {
  if (num_entries <= kMaxReplyEntries) return absl::OkStatus();
  return InvalidArgument("the reply would be too large: max_tokens times n times the prompts, and ",
                         "with logprobs times (logprobs + 2), comes to ", num_entries,
                         ", and the limit is ", kMaxReplyEntries,
                         "; lower one of them, or stream the reply");
}

absl::Status ReaderTooSlow() {
  return Error(absl::StatusCode::kResourceExhausted, "the reader fell more than ",
               FormatBytes(kMaxUnreadBytes), " behind the stream; read faster, or ask for less");
}

absl::Status ValidatePriority(int priority) {
  return RequireRange("priority", priority, kMinPriority, kMaxPriority);
}

absl::Status ValidateWindow(const Window& window) {
  absl::Status status = RequireRange("window.sink", window.num_sink_frames, 0, kMaxPosition);
  status.Update(RequireRange("window.recent", window.num_recent_frames, 0, kMaxPosition));
  status.Update(RequireRange("window.frame_tokens", window.frame_tokens, 1, kMaxPosition));
  return status;
}

absl::Status RequireRope(const ModelInfo& model, std::string_view purpose) {
  if (model.has_rope()) return absl::OkStatus();
  return Error(absl::StatusCode::kFailedPrecondition, purpose,
               " moves keys to other positions, and ", model.architecture,
               " has learned positions, which are mixed into its KV for good; edit with "
               "positions=keep, or resend the tokens that should stay");
}

int RoomForOutput(const GenerationRequest& request, const EngineLimits& limits,
                  const ModelInfo& model) {
  const int num_tokens = std::ssize(request.prompt);
  const int num_positions = std::min(kMaxPosition - request.provenance().positions.At(num_tokens),
                                     RoomWithItsFactors(request, model));
  if (!request.window) {
    return std::min({limits.max_tokens() - num_tokens, limits.max_context - SpanOf(request, model),
                     num_positions});
  }
  // Nothing else would end a choice whose model never does.
  const bool has_limit = request.stop.max_tokens != StopParams().max_tokens;
  return std::min(has_limit ? kMaxWindowedOutput : limits.max_context, num_positions);
}

absl::Status ValidateRequest(const GenerationRequest& request, const EngineLimits& limits,
                             const ModelInfo& model) {
  KVRELAY_RETURN_IF_ERROR(ValidateRequestId(request.id));
  KVRELAY_RETURN_IF_ERROR(RequireRange("n", request.num_choices, 1, kMaxChoices));
  KVRELAY_RETURN_IF_ERROR(
      RequireRange("logprobs", request.num_logprobs.value_or(0), 0, kMaxLogprobs));
  KVRELAY_RETURN_IF_ERROR(ValidateSampling(request.sampling, limits.vocab_size));
  KVRELAY_RETURN_IF_ERROR(ValidateStops(request.stop, limits.vocab_size));
  KVRELAY_RETURN_IF_ERROR(ValidateResumed(request, limits.vocab_size));
  // No caller can give a priority to a request that keeps its KV and samples nothing.
  if (request.samples || !request.keeps_kv) {
    KVRELAY_RETURN_IF_ERROR(ValidatePriority(request.urgency.priority));
  }
  if (request.keeps_kv) {
    KVRELAY_RETURN_IF_ERROR(Require(request.num_choices == 1, "n", request.num_choices,
                                    "1 in a session or an interaction (fork a session for more)"));
  }
  KVRELAY_RETURN_IF_ERROR(
      ValidateInputs(request.prompt, request.num_history_tokens, request.embeddings.get(), model));
  const int last = std::ssize(request.prompt) - 1;
  if (request.samples && last >= 0 && request.prompt[last] == kNoToken &&
      !(request.embeddings && request.embeddings->indices.back() == last)) {
    return InvalidArgument(
        "the session ends in an embedding or an unknown token, which cannot be run again for its "
        "logits; add at least one token");
  }
  return ValidateFit(request, limits, model);
}

}  // namespace kvrelay
