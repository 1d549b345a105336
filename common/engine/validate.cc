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

absl::Status ValidateSampling(const SamplingParams& params, int vocab_size) {
  absl::Status status;  // Update() keeps the first failure.
  status.Update(Require(params.temperature >= 0 && std::isfinite(params.temperature), "temperature",
                        params.temperature, "0 or more"));
  status.Update(Require(params.top_p > 0 && params.top_p <= 1, "top_p", params.top_p,
                        "above 0 and at most 1"));
  status.Update(
      Require(params.top_k >= -1, "top_k", params.top_k, "positive, or 0 or -1 for no limit"));
  status.Update(RequireRange("min_p", params.min_p, 0, 1));
  status.Update(Require(params.repetition_penalty > 0 && std::isfinite(params.repetition_penalty),
                        "repetition_penalty", params.repetition_penalty, "above 0"));
  status.Update(RequireRange("presence_penalty", params.presence_penalty, -2, 2));
  status.Update(RequireRange("frequency_penalty", params.frequency_penalty, -2, 2));
  for (const auto& [token, bias] : params.logit_bias) {
    KVRELAY_RETURN_IF_ERROR(ValidateTokens("logit_bias", {&token, 1}, vocab_size));
    KVRELAY_RETURN_IF_ERROR(
        RequireRange("a logit_bias value", bias, -kMaxLogitBias, kMaxLogitBias));
  }
  return status;
}

absl::Status ValidateStops(const StopRules& params, int vocab_size) {
  absl::Status status;
  status.Update(Require(params.max_tokens >= 1, "max_tokens", params.max_tokens, "at least 1"));
  status.Update(Require(params.min_tokens >= 0 && params.min_tokens <= params.max_tokens,
                        "min_tokens", params.min_tokens, "from 0 to max_tokens"));
  status.Update(ValidateStopSizes(params));
  KVRELAY_RETURN_IF_ERROR(status);
  status.Update(ValidateTokens("stop_token_ids", params.tokens, vocab_size));
  for (const std::vector<Token>& sequence : params.sequences) {
    status.Update(ValidateTokens("stop_token_sequences", sequence, vocab_size));
  }
  return status;
}

// The fewest tokens that the request will generate, and the most.
int MinOutputOf(const Request& request) {
  return request.generate() ? std::max(1, request.generate()->stop.min_tokens) : 0;
}
int MaxOutputOf(const Request& request) {
  return request.generate() ? request.generate()->stop.max_tokens : StopRules::kNoLimit;
}

// The number of positions that the input spans, its gaps included.
int SpanOf(const Request& request, const ModelInfo& model) {
  const Positions positions = request.input.provenance().positions;
  return positions.At(std::ssize(request.input.tokens)) - (model.has_rope() ? positions.At(0) : 0);
}

absl::Status ValidateWindowedFit(const Request& request, const EngineLimits& limits,
                                 const ModelInfo& model) {
  const Window& window = *request.window;
  KVRELAY_RETURN_IF_ERROR(RequireOnlyPages(model, "a window"));
  KVRELAY_RETURN_IF_ERROR(RequireRope(model, "a window"));
  KVRELAY_RETURN_IF_ERROR(ValidateWindow(window));
  KVRELAY_RETURN_IF_ERROR(Require(window.num_recent_frames >= 1, "window.recent",
                                  window.num_recent_frames, "at least 1"));
  KVRELAY_RETURN_IF_ERROR(Annotate(ValidateLength(window.capacity(), limits), "the window"));
  if (const absl::Status fit = ValidateLength(request.input.num_history_tokens, limits);
      !fit.ok()) {
    return PromptTooLong(Cat("the session's ", fit.message()));
  }
  if (MaxOutputOf(request) != StopRules::kNoLimit) {
    KVRELAY_RETURN_IF_ERROR(
        RequireRange("with a window, max_tokens", MaxOutputOf(request), 1, kMaxWindowedOutput));
  }
  if (RoomForOutput(request, limits, model) >= std::max(1, MinOutputOf(request))) {
    return absl::OkStatus();
  }
  return InvalidArgument("the output has no room for min_tokens, or its positions would pass ",
                         kMaxPosition, "; raise max_tokens, or compact the session");
}

absl::Status ValidateWholeFit(const Request& request, const EngineLimits& limits,
                              const ModelInfo& model) {
  const int64_t num_tokens = std::ssize(request.input.tokens);
  const int num_new = MinOutputOf(request);
  if (const absl::Status fit = ValidateLength(num_tokens + num_new, limits); !fit.ok()) {
    if (num_new == 0) return PromptTooLong(MessageOf(fit));
    return PromptTooLong(Cat("it has ", num_tokens, " tokens and needs room for ", num_new,
                             num_new > 1 ? " more (min_tokens)" : " more", ", and ",
                             fit.message()));
  }
  const bool grows = num_new > 0 || num_tokens > request.input.num_history_tokens;
  if (const int span = SpanOf(request, model) + num_new; grows && span > limits.max_context) {
    return PromptTooLong(Cat("with the gaps that edits left, the tokens would span ", span,
                             " positions, and the context limit is ", limits.max_context,
                             "; compact or truncate the session"));
  }
  if (request.input.provenance().positions.At(num_tokens) + num_new > kMaxPosition) {
    return InvalidArgument("the positions would pass ", kMaxPosition, "; compact the session");
  }
  return absl::OkStatus();
}

EngineLimits LimitsFor(const Request& request, const EngineLimits& limits) {
  const int first = request.FirstKeptSlot();
  if (first == 0) return limits.KeepingAllPages();
  return limits.KeepingWindowFrom(first, std::ssize(request.input.tokens));
}

absl::Status ValidateFit(const Request& request, const EngineLimits& limits,
                         const ModelInfo& model) {
  int64_t num_tokens = std::ssize(request.input.tokens);
  if (num_tokens == 0 && request.generate()) {
    return InvalidArgument("the prompt is empty; it needs at least one token");
  }
  KVRELAY_RETURN_IF_ERROR(request.window ? ValidateWindowedFit(request, limits, model)
                                         : ValidateWholeFit(request, limits, model));
  const int num_new = MinOutputOf(request);
  if (RoomWithItsFactors(request, model) < num_new) {
    return PromptTooLong(
        Cat("past the model's original context of ", model.original_context(),
            " tokens, LongRoPE needs all KV computed again, and the session holds embeddings or "
            "tokens without ids; resend the whole prompt, or shorten the session"));
  }
  const int num_choices = request.generate() ? request.generate()->num_choices : 1;
  if (num_choices == 1) return absl::OkStatus();
  if (request.window) num_tokens = std::min(num_tokens, request.window->capacity() - 1);
  int64_t num_pages = num_tokens / limits.page_size;
  if (const int64_t num_behind =
          num_pages -
          CeilDiv(std::max(limits.window_size, limits.num_kept_slots), limits.page_size) - 1;
      num_behind > 0) {
    num_pages -= num_behind * limits.shares.window_page / PoolShares::kWholePage;
  }
  num_pages += num_choices;
  if (num_pages > limits.num_pages) {
    return InvalidArgument("n = ", num_choices, " needs at least ", num_pages,
                           " KV pages for this prompt, and the pool has ", limits.num_pages,
                           "; lower n or raise --kv-memory");
  }
  return absl::OkStatus();
}

absl::Status ValidateResumed(const GenerateTask& task, int vocab_size) {
  if (task.resumed.empty()) return absl::OkStatus();
  if (std::ssize(task.resumed) != task.num_choices) {
    return InvalidArgument("resume has ", task.resumed.size(), " choices, and n is ",
                           task.num_choices);
  }
  for (const ResumedChoice& choice : task.resumed) {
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
    const bool keeps_all = limits.num_kept_slots >= num_tokens;
    return InvalidArgument(
        num_tokens, " tokens exceed the KV pool, which holds ", limits.max_tokens(),
        keeps_all ? " if none is freed behind the sliding window" : "", "; raise --kv-memory");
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
  if (!indices.empty() && !model.takes_embeddings) {
    return InvalidArgument("the prompt holds embeddings, but each layer of this ",
                           model.architecture,
                           " model looks up the token's id; send text or token ids");
  }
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

absl::Status ValidateStopSizes(const StopRules& stop) {
  absl::Status status;
  status.Update(RequireRange("the number of stop_token_ids", stop.tokens.size(), 0, kMaxStops));
  status.Update(
      RequireRange("the number of stop_token_sequences", stop.sequences.size(), 0, kMaxStops));
  KVRELAY_RETURN_IF_ERROR(status);
  for (const std::vector<Token>& sequence : stop.sequences) {
    status.Update(RequireRange("the length of each of stop_token_sequences", sequence.size(), 1,
                               kMaxStopSequenceTokens));
  }
  return status;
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

absl::Status RequireOnlyPages(const ModelInfo& model, std::string_view purpose) {
  if (!model.is_hybrid()) return absl::OkStatus();
  return Error(absl::StatusCode::kFailedPrecondition, purpose,
               " takes tokens out of a sequence, and ", model.architecture,
               " has recurrent layers, whose state has mixed all earlier tokens for good; pop or "
               "truncate the session, or resend the tokens that should stay");
}

absl::Status RequireKnownTokens(std::span<const Token> tokens) {
  const auto unknown = std::ranges::find(tokens, kNoToken);
  if (unknown == tokens.end()) return absl::OkStatus();
  return Error(absl::StatusCode::kFailedPrecondition,
               "a recurrent state cannot be taken back to an earlier token, and the session cannot "
               "be computed again, because its token ",
               unknown - tokens.begin(),
               " is an embedding or has no id; only add to this session, or truncate it before "
               "that token");
}

int RoomForOutput(const Request& request, const EngineLimits& limits, const ModelInfo& model) {
  const int num_tokens = std::ssize(request.input.tokens);
  const int num_positions =
      std::min(kMaxPosition - request.input.provenance().positions.At(num_tokens),
               RoomWithItsFactors(request, model));
  if (!request.window) {
    return std::min({LimitsFor(request, limits).max_tokens() - num_tokens,
                     limits.max_context - SpanOf(request, model), num_positions});
  }
  // Nothing else would end a choice whose model never does.
  const bool has_limit = MaxOutputOf(request) != StopRules::kNoLimit;
  return std::min(has_limit ? kMaxWindowedOutput : limits.max_context, num_positions);
}

absl::Status ValidateGenerateTask(const GenerateTask& task, int vocab_size) {
  KVRELAY_RETURN_IF_ERROR(RequireRange("n", task.num_choices, 1, kMaxChoices));
  KVRELAY_RETURN_IF_ERROR(RequireRange("logprobs", task.num_logprobs.value_or(0), 0, kMaxLogprobs));
  KVRELAY_RETURN_IF_ERROR(ValidateSampling(task.sampling, vocab_size));
  KVRELAY_RETURN_IF_ERROR(ValidateStops(task.stop, vocab_size));
  return ValidateResumed(task, vocab_size);
}

absl::Status ValidateRequest(const Request& request, const EngineLimits& limits,
                             const ModelInfo& model) {
  const Input& input = request.input;
  const GenerateTask* const task = request.generate();
  KVRELAY_RETURN_IF_ERROR(ValidateRequestId(request.id));
  if (task) KVRELAY_RETURN_IF_ERROR(ValidateGenerateTask(*task, limits.vocab_size));
  if (const auto* score = std::get_if<ScoreTask>(&request.task)) {
    KVRELAY_RETURN_IF_ERROR(RequireRange("logprobs", score->num_logprobs, 0, kMaxLogprobs));
  }
  if (request.is<EditTask>()) KVRELAY_RETURN_IF_ERROR(RequireOnlyPages(model, "this edit"));
  // The priority of a session's fill or edit is the worker's own choice, and may be kMovePriority.
  if (task || request.keep == Keep::kNothing) {
    KVRELAY_RETURN_IF_ERROR(ValidatePriority(request.urgency.priority));
  }
  if (task && request.keep == Keep::kSnapshot) {
    KVRELAY_RETURN_IF_ERROR(Require(task->num_choices == 1, "n", task->num_choices,
                                    "1 in a session or an interaction (fork a session for more)"));
  }
  KVRELAY_RETURN_IF_ERROR(
      ValidateInputs(input.tokens, input.num_history_tokens, input.embeddings.get(), model));
  const int last = std::ssize(input.tokens) - 1;
  if (task && last >= 0 && input.tokens[last] == kNoToken &&
      !(input.embeddings && input.embeddings->indices.back() == last)) {
    return InvalidArgument(
        "the session ends in an embedding or an unknown token, which cannot be run again for its "
        "logits; add at least one token");
  }
  return ValidateFit(request, LimitsFor(request, limits), model);
}

}  // namespace kvrelay
