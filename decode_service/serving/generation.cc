#include "decode_service/serving/generation.h"

#include <algorithm>
#include <set>
#include <string>

#include "common/base/random.h"
#include "common/base/status.h"
#include "common/engine/validate.h"

namespace kvrelay {
namespace {

SamplingParams SamplingOf(const GenerateParams& given, const SamplingParams& model) {
  SamplingParams params{
      .temperature = given.temperature.value_or(model.temperature),
      .top_p = given.top_p.value_or(model.top_p),
      .top_k = given.top_k.value_or(model.top_k),
      .min_p = given.min_p.value_or(model.min_p),
      .repetition_penalty = given.repetition_penalty.value_or(model.repetition_penalty),
      .presence_penalty = given.presence_penalty,
      .frequency_penalty = given.frequency_penalty,
      .logit_bias = given.logit_bias,
      .seed = given.seed ? *given.seed : RandomSeed()};
  if (model.logit_bias.empty()) return params;
  // The model's biases hold for the tokens that the caller gives none.
  std::set<Token> biased;
  for (const auto& [token, bias] : given.logit_bias) biased.insert(token);
  for (const auto& [token, bias] : model.logit_bias) {
    if (biased.insert(token).second) params.logit_bias.emplace_back(token, bias);
  }
  return params;
}

// The model's max_tokens is raised to the caller's min_tokens if need be, and the model's
// min_tokens is lowered to the caller's max_tokens.
StopRules StopRulesOf(const GenerateParams& given, const GenerationDefaults& model) {
  const int max_tokens =
      given.max_tokens.value_or(std::max(model.max_tokens, given.min_tokens.value_or(0)));
  return {.max_tokens = max_tokens,
          .min_tokens = given.min_tokens.value_or(std::min(model.min_tokens, max_tokens)),
          .tokens = given.stop_tokens,
          .sequences = given.stop_sequences};
}

}  // namespace

Generation MakeGeneration(const GenerateParams& params, const Caller& caller,
                          const GenerationDefaults& defaults) {
  Generation generation{
      .request = {.id = params.request_id.empty() ? RandomId() : params.request_id,
                  .traceparent = caller.traceparent,
                  .arrival = params.arrival,
                  .tenant = caller.tenant,
                  .urgency = {params.priority, caller.deadline, caller.granted_priority},
                  .task = GenerateTask{.sampling = SamplingOf(params, defaults.sampling),
                                       .stop = StopRulesOf(params, defaults),
                                       .num_choices = params.num_choices,
                                       .num_logprobs = params.num_logprobs,
                                       .resumed = params.resumed},
                  .window = params.window},
      .stop_strings =
          params.stop_strings.value_or(params.ignore_eos ? StopStrings() : defaults.stop_strings),
      .ignore_eos = params.ignore_eos,
      .skip_special_tokens = params.skip_special_tokens,
      .reports_resumed = params.reports_resumed};
  generation.seed = generation.task().sampling.seed;
  return generation;
}

absl::Status ShapeOutput(const PromptEncoder& encoder, const Prompt& prompt,
                         const GenerateParams& params, Generation& generation) {
  if (!generation.request.generate()) return absl::OkStatus();
  ReplyPlan plan{.constraint = params.constraint};
  if (const auto* const chat = std::get_if<Chat>(&prompt)) {
    KVRELAY_ASSIGN_OR_RETURN(
        plan, encoder.chat_format()->PlanReply(chat->options, generation.request.input.tokens,
                                               params.constraint));
  }
  generation.syntax = std::move(plan.syntax);
  generation.constraint = std::move(plan.constraint);
  if (!generation.constraint) return absl::OkStatus();

  // A grammar may allow nothing but an end token.
  if (params.ignore_eos || params.min_tokens > 0) {
    return InvalidArgument(params.ignore_eos ? "ignore_eos" : "min_tokens",
                           " cannot be combined with structured output or an enforced tool call, "
                           "whose grammar decides where the answer ends");
  }
  // Nor may the model's defaults prolong the answer, or end it where the grammar is not complete.
  generation.task().stop.min_tokens = 0;
  generation.stop_strings = params.stop_strings.value_or(StopStrings());
  return absl::OkStatus();
}

absl::Status ValidateStopStrings(const StopStrings& strings) {
  constexpr size_t kMaxBytes = 1024;
  if (std::ssize(strings) > kMaxStops) {
    return InvalidArgument("the number of stop strings must be from 0 to ", kMaxStops, ", not ",
                           strings.size());
  }
  for (const std::string& text : strings) {
    if (text.empty() || text.size() > kMaxBytes) {
      return InvalidArgument("the bytes in a stop string must be from 1 to ", kMaxBytes, ", not ",
                             text.size());
    }
  }
  return absl::OkStatus();
}

}  // namespace kvrelay
