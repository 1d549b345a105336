#include "decode_service/grpc/generation_proto.h"

#include <google/protobuf/unknown_field_set.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "common/base/random.h"

namespace kvrelay {
namespace {

SamplingParams SamplingFromProto(const v1::Sampling& proto) {
  SamplingParams params{.presence_penalty = proto.presence_penalty(),
                        .frequency_penalty = proto.frequency_penalty(),
                        .seed = proto.has_seed() ? proto.seed() : RandomSeed()};
  for (const auto& [token, bias] : proto.logit_bias()) params.logit_bias.emplace_back(token, bias);
  return params;
}

StopParams StopFromProto(const v1::Stopping& proto) {
  StopParams params{.strings = std::vector<std::string>(proto.stop().begin(), proto.stop().end()),
                    .tokens = {proto.stop_token_ids().begin(), proto.stop_token_ids().end()},
                    .ignore_eos = proto.ignore_eos()};
  for (const v1::TokenIds& sequence : proto.stop_token_sequences()) {
    params.sequences.emplace_back(sequence.ids().begin(), sequence.ids().end());
  }
  return params;
}

GivenSettings GivenIn(const v1::Sampling& sampling, const v1::Stopping& stopping) {
  GivenSettings given;
  if (sampling.has_temperature()) given.temperature = sampling.temperature();
  if (sampling.has_top_p()) given.top_p = sampling.top_p();
  if (sampling.has_top_k()) given.top_k = sampling.top_k();
  if (sampling.has_min_p()) given.min_p = sampling.min_p();
  if (sampling.has_repetition_penalty()) given.repetition_penalty = sampling.repetition_penalty();
  if (stopping.has_min_tokens()) given.min_tokens = stopping.min_tokens();
  if (stopping.has_max_tokens()) given.max_tokens = stopping.max_tokens();
  return given;
}

void Fill(const TokenLogprob& logprob, v1::TokenLogprob& proto) {
  proto.set_token_id(logprob.token);
  proto.set_logprob(logprob.logprob);
}

void AppendLogprobs(const Logprobs& logprobs, v1::Choice& choice) {
  v1::Logprobs& proto = *choice.add_logprobs();
  Fill(logprobs.sampled, *proto.mutable_sampled());
  for (const TokenLogprob& top : logprobs.top) Fill(top, *proto.add_top());
}

void AppendAllButLogprobs(const ChoiceStep& step, v1::Choice& choice) {
  choice.mutable_text()->append(step.text);
  choice.add_token_ids(step.token);
  if (step.finish_reason == FinishReason::kStop) choice.set_finish_reason(v1::FINISH_REASON_STOP);
  if (step.finish_reason == FinishReason::kLength)
    choice.set_finish_reason(v1::FINISH_REASON_LENGTH);
}

}  // namespace

uint64_t RandomSeed() { return RandomBits() >> 11; }

GenerationRequest FromProto(const v1::GenerateRequest& proto, const Caller& caller,
                            const GenerationDefaults& defaults) {
  GenerationRequest request{.id = proto.request_id().empty() ? RandomId() : proto.request_id(),
                            .traceparent = caller.traceparent,
                            .tenant = caller.tenant,
                            .urgency = {proto.priority(), caller.deadline, caller.granted_priority},
                            .sampling = SamplingFromProto(proto.sampling()),
                            .stop = StopFromProto(proto.stopping()),
                            .skip_special_tokens = !proto.keep_special_tokens()};
  defaults.Apply(GivenIn(proto.sampling(), proto.stopping()), request);
  if (proto.has_n()) request.num_choices = proto.n();
  if (proto.has_logprobs()) request.num_logprobs = proto.logprobs();
  if (proto.has_window()) request.window = FromProto(proto.window());
  for (const v1::ResumedChoice& choice : proto.resume()) {
    request.resumed.push_back(
        {{choice.token_ids().begin(), choice.token_ids().end()}, choice.finished()});
  }
  return request;
}

Window FromProto(const v1::Window& proto) {
  Window window{proto.sink(), proto.recent()};
  if (proto.has_frame_tokens()) window.frame_tokens = proto.frame_tokens();
  return window;
}

v1::Usage ToProto(const Usage& usage) {
  v1::Usage proto;
  proto.set_prompt_tokens(usage.num_prompt_tokens);
  proto.set_cached_tokens(usage.num_cached_tokens);
  proto.set_remote_tokens(usage.num_remote_tokens);
  proto.set_completion_tokens(usage.num_completion_tokens);
  proto.set_kv_bytes_received(usage.kv_bytes_received);
  proto.set_shared_pages(usage.num_shared_pages);
  proto.set_kv_bytes_uploaded(usage.kv_bytes_uploaded);
  proto.set_fallback(usage.fallback);
  proto.set_accepted_draft_tokens(usage.num_accepted_draft_tokens);
  return proto;
}

v1::Timing ToProto(const Timing& timing) {
  v1::Timing proto;
  proto.set_queue_ms(ToMillis(timing.queue));
  proto.set_prefill_ms(ToMillis(timing.prefill));
  proto.set_transfer_ms(ToMillis(timing.transfer));
  proto.set_first_token_ms(ToMillis(timing.first_token));
  proto.set_total_ms(ToMillis(timing.total));
  proto.set_decode_tokens_per_s(timing.decode_tokens_per_s);
  return proto;
}

void AppendStep(const ChoiceStep& step, google::protobuf::RepeatedPtrField<v1::Choice>& choices) {
  const auto precedes = [](const v1::Choice& choice, int index) { return choice.index() < index; };
  const int place =
      std::lower_bound(choices.begin(), choices.end(), step.choice, precedes) - choices.begin();
  if (place == choices.size() || choices[place].index() != step.choice) {
    choices.Add()->set_index(step.choice);
    std::rotate(choices.pointer_begin() + place, choices.pointer_end() - 1, choices.pointer_end());
  }

  AppendAllButLogprobs(step, choices[place]);
  if (step.logprobs) AppendLogprobs(*step.logprobs, choices[place]);
}

void EncodedChoices::Add(const ChoiceStep& step) {
  Choice& choice = choices_[step.choice];
  AppendAllButLogprobs(step, choice.head);
  if (!step.logprobs) return;
  // Serialised messages that follow each other are read as one, with their lists joined.
  v1::Choice more;
  AppendLogprobs(*step.logprobs, more);
  choice.logprobs += more.SerializeAsString();
}

void EncodedChoices::MoveTo(google::protobuf::Message& response, int field_number) {
  google::protobuf::UnknownFieldSet& fields =
      *response.GetReflection()->MutableUnknownFields(&response);
  for (auto& [index, choice] : choices_) {
    choice.head.set_index(index);
    choice.logprobs += choice.head.SerializeAsString();
    // Older versions of protobuf copy the string, so each is freed before the next is added.
    fields.AddLengthDelimited(field_number, std::string(std::move(choice.logprobs)));
  }
  choices_.clear();
}

}  // namespace kvrelay
