#include "common/engine/generator.h"

#include <algorithm>
#include <future>
#include <set>

#include "common/base/status.h"
#include "common/engine/validate.h"

namespace kvrelay {

void GenerationDefaults::Apply(const GivenSettings& given, GenerationRequest& request) const {
  SamplingParams& params = request.sampling;
  params.temperature = given.temperature.value_or(sampling.temperature);
  params.top_p = given.top_p.value_or(sampling.top_p);
  params.top_k = given.top_k.value_or(sampling.top_k);
  params.min_p = given.min_p.value_or(sampling.min_p);
  params.repetition_penalty = given.repetition_penalty.value_or(sampling.repetition_penalty);
  if (!sampling.logit_bias.empty()) {
    std::set<Token> biased;
    for (const auto& [token, bias] : params.logit_bias) biased.insert(token);
    for (const auto& [token, bias] : sampling.logit_bias) {
      if (biased.insert(token).second) params.logit_bias.emplace_back(token, bias);
    }
  }

  // A limit of the model's gives way to the opposite one of the request.
  StopParams& stops = request.stop;
  stops.max_tokens =
      given.max_tokens.value_or(std::max(stop.max_tokens, given.min_tokens.value_or(0)));
  stops.min_tokens = given.min_tokens.value_or(std::min(stop.min_tokens, stops.max_tokens));
  if (stops.strings.empty() && !stops.ignore_eos) stops.strings = stop.strings;
}

Generator::Generator(Engine& engine, const Tokenizer& tokenizer, KvSource* source,
                     GenerationDefaults defaults)
    : engine_(engine), tokenizer_(tokenizer), source_(source), defaults_(std::move(defaults)) {
  const auto can_be_sampled = [this](Token token) {
    return token >= 0 && token < engine_.limits().vocab_size;
  };
  std::erase_if(defaults_.sampling.logit_bias,
                [&](const auto& bias) { return !can_be_sampled(bias.first); });
  const auto add = [&](std::span<const Token> tokens) {
    for (const Token token : tokens) {
      if (can_be_sampled(token) && std::ranges::count(eos_tokens_, token) == 0) {
        eos_tokens_.push_back(token);
      }
    }
  };
  add(engine.model_info().eos_tokens);
  add(tokenizer.eos_tokens());
}

absl::Status Generator::Validate(const GenerationRequest& request) const {
  return ValidateRequest(request, engine_.limits(), engine_.model_info());
}

absl::Status Generator::ValidateWholeReply(std::span<const GenerationRequest> requests) const {
  int64_t num_entries = 0;
  for (const GenerationRequest& request : requests) {
    // An open-ended choice usually ends long before the context limit. If it does not, the limit on
    // the reply is met as it grows.
    const StopParams& stop = request.stop;
    const bool is_open_ended = stop.max_tokens == defaults_.stop.max_tokens && !stop.ignore_eos;
    const int64_t num_tokens =
        std::min(is_open_ended ? stop.min_tokens : stop.max_tokens,
                 RoomForOutput(request, engine_.limits(), engine_.model_info()));
    num_entries += num_tokens * request.num_choices * EntriesPerToken(request.num_logprobs);
  }
  return ValidateReplySize(num_entries);
}

absl::Status Generator::Start(GenerationRequest request, GenerationSink sink,
                              std::stop_token cancel) const {
  const EngineLimits& limits = engine_.limits();
  KVRELAY_RETURN_IF_ERROR(Validate(request));

  StopParams& stop = request.stop;
  stop.max_tokens = std::min(stop.max_tokens, RoomForOutput(request, limits, engine_.model_info()));
  if (!stop.ignore_eos)
    stop.tokens.insert(stop.tokens.end(), eos_tokens_.begin(), eos_tokens_.end());
  KVRELAY_ASSIGN_OR_RETURN(std::unique_ptr<Job> job, MakeGeneration(std::move(request), tokenizer_,
                                                                    source_, std::move(sink)));
  return engine_.Submit(std::move(job), std::move(cancel));
}

absl::StatusOr<GenerationUpdate> Generator::Run(GenerationRequest request, std::stop_token cancel,
                                                GenerationSink on_steps) const {
  std::promise<GenerationUpdate> promise;
  std::future<GenerationUpdate> future = promise.get_future();
  auto sink = [&on_steps, promise = std::move(promise)](const GenerationUpdate& update) mutable {
    if (on_steps && !update.steps.empty()) on_steps({update.steps, update.usage, update.timing});
    if (update.outcome)
      promise.set_value(
          {{}, update.usage, update.timing, update.outcome, update.kept, {}, update.resumed_text});
  };
  KVRELAY_RETURN_IF_ERROR(Start(std::move(request), std::move(sink), std::move(cancel)));
  GenerationUpdate last = future.get();
  KVRELAY_RETURN_IF_ERROR(*last.outcome);
  return last;
}

}  // namespace kvrelay
