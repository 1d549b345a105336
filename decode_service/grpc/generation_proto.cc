#include "decode_service/grpc/generation_proto.h"

#include <google/protobuf/unknown_field_set.h>

#include <utility>
#include <vector>

#include "common/base/status.h"
#include "decode_service/grpc/chat_proto.h"

namespace kvrelay {
namespace {

void ReadSampling(const v1::Sampling& proto, GenerateParams& params) {
  if (proto.has_temperature()) params.temperature = proto.temperature();
  if (proto.has_top_p()) params.top_p = proto.top_p();
  if (proto.has_top_k()) params.top_k = proto.top_k();
  if (proto.has_min_p()) params.min_p = proto.min_p();
  if (proto.has_repetition_penalty()) params.repetition_penalty = proto.repetition_penalty();
  if (proto.has_seed()) params.seed = proto.seed();
  params.presence_penalty = proto.presence_penalty();
  params.frequency_penalty = proto.frequency_penalty();
  for (const auto& [token, bias] : proto.logit_bias()) params.logit_bias.emplace_back(token, bias);
}

void ReadStopping(const v1::Stopping& proto, GenerateParams& params) {
  if (proto.has_min_tokens()) params.min_tokens = proto.min_tokens();
  if (proto.has_max_tokens()) params.max_tokens = proto.max_tokens();
  if (!proto.stop().empty()) {
    params.stop_strings.emplace(std::vector<std::string>(proto.stop().begin(), proto.stop().end()));
  }
  params.stop_tokens.assign(proto.stop_token_ids().begin(), proto.stop_token_ids().end());
  for (const v1::TokenIds& sequence : proto.stop_token_sequences()) {
    params.stop_sequences.push_back(FromProto(sequence));
  }
  params.ignore_eos = proto.ignore_eos();
}

absl::StatusOr<Constraint> ConstraintOf(const v1::StructuredOutput& proto) {
  using Kind = Constraint::Kind;
  if (proto.has_json_schema()) return Constraint{Kind::kJsonSchema, proto.json_schema()};
  if (proto.has_regex()) return Constraint{Kind::kRegex, proto.regex()};
  if (proto.has_grammar()) return Constraint{Kind::kGrammar, proto.grammar()};
  if (proto.has_structural_tag()) return Constraint{Kind::kStructuralTag, proto.structural_tag()};
  if (!proto.has_choice()) {
    return InvalidArgument(
        "structured_output is empty; set json_schema, regex, choice, grammar or structural_tag");
  }
  const auto& texts = proto.choice().texts();
  return Constraint{.kind = Kind::kChoice, .choices = {texts.begin(), texts.end()}};
}

PromptPart PartOf(const v1::PromptPart& proto) {
  if (proto.has_text()) return proto.text();
  if (proto.has_token_ids()) return FromProto(proto.token_ids());
  if (!proto.has_embeddings()) return std::monostate();
  const v1::Embeddings& rows = proto.embeddings();
  return EmbeddingRows{{rows.values().begin(), rows.values().end()}, rows.hidden_size()};
}

// Reads the fields that GenerateRequest and AppendToSessionRequest share.
template <typename Proto>
absl::StatusOr<GenerateRequest> ReadSharedFields(const Proto& proto, bool asks_for_answer) {
  GenerateRequest request{.turn = {proto.session_id(), proto.resend()}};
  if (proto.has_window()) request.params.window = FromProto(proto.window());
  if (proto.has_text()) request.prompt = proto.text();
  if (proto.has_token_ids()) request.prompt = FromProto(proto.token_ids());
  if (proto.has_chat()) {
    KVRELAY_ASSIGN_OR_RETURN(request.prompt, FromProto(proto.chat(), asks_for_answer));
  }
  if (proto.has_parts()) {
    std::vector<PromptPart> parts;
    for (const v1::PromptPart& part : proto.parts().parts()) parts.push_back(PartOf(part));
    request.prompt = std::move(parts);
  }
  return request;
}

v1::Timing TimingToProto(const Timing& timing) {
  v1::Timing proto;
  proto.set_queue_ms(ToMillis(timing.queue));
  proto.set_prefill_ms(ToMillis(timing.prefill));
  proto.set_transfer_ms(ToMillis(timing.transfer));
  proto.set_first_token_ms(ToMillis(timing.first_token));
  proto.set_total_ms(ToMillis(timing.total));
  proto.set_decode_tokens_per_s(timing.decode_tokens_per_s);
  return proto;
}

template <typename Response>
void SetSharedFields(const GenerationUpdate& update, Response& response) {
  response.set_request_id(update.request_id);
  response.set_seed(update.seed);
  *response.mutable_usage() = ToProto(update.usage);
  *response.mutable_timing() = TimingToProto(update.timing);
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

// Pieces of one call are merged.
void AppendCallPiece(const ToolCallDelta& delta, v1::Choice& choice) {
  auto& pieces = *choice.mutable_tool_calls();
  if (pieces.empty() || pieces.rbegin()->index() != delta.index) {
    v1::ToolCallPiece& piece = *pieces.Add();
    piece.set_index(delta.index);
    piece.mutable_call()->set_id(delta.id);
    piece.mutable_call()->set_name(delta.name);
  }
  pieces.rbegin()->mutable_call()->mutable_arguments_json()->append(delta.arguments);
}

v1::FinishReason FinishReasonToProto(FinishReason reason) {
  if (reason == FinishReason::kStop) return v1::FINISH_REASON_STOP;
  if (reason == FinishReason::kLength) return v1::FINISH_REASON_LENGTH;
  if (reason == FinishReason::kToolCalls) return v1::FINISH_REASON_TOOL_CALLS;
  return v1::FINISH_REASON_UNSPECIFIED;
}

void AppendAllButLogprobs(const ChoiceStep& step, v1::Choice& choice) {
  choice.mutable_text()->append(step.text);
  if (!step.reasoning.empty()) choice.mutable_reasoning()->append(step.reasoning);
  for (const ToolCallDelta& delta : step.tool_calls) AppendCallPiece(delta, choice);
  if (step.token != kNoToken) choice.add_token_ids(step.token);
  if (step.finish_reason != FinishReason::kNone) {
    choice.set_finish_reason(FinishReasonToProto(step.finish_reason));
  }
}

}  // namespace

absl::StatusOr<GenerateRequest> FromProto(const v1::GenerateRequest& proto) {
  KVRELAY_ASSIGN_OR_RETURN(GenerateRequest request,
                           ReadSharedFields(proto, /*asks_for_answer=*/true));
  if (proto.has_session_revision()) request.turn.revision = proto.session_revision();
  GenerateParams& params = request.params;
  params.request_id = proto.request_id();
  params.priority = proto.priority();
  params.skip_special_tokens = !proto.keep_special_tokens();
  ReadSampling(proto.sampling(), params);
  ReadStopping(proto.stopping(), params);
  if (proto.has_structured_output()) {
    KVRELAY_ASSIGN_OR_RETURN(params.constraint, ConstraintOf(proto.structured_output()));
  }
  if (proto.has_n()) params.num_choices = proto.n();
  if (proto.has_logprobs()) params.num_logprobs = proto.logprobs();
  for (const v1::ResumedChoice& choice : proto.resume()) {
    params.resumed.push_back(
        {{choice.token_ids().begin(), choice.token_ids().end()}, choice.finished()});
  }
  return request;
}

absl::StatusOr<GenerateRequest> FromProto(const v1::AppendToSessionRequest& proto) {
  return ReadSharedFields(proto, /*asks_for_answer=*/false);
}

std::vector<Token> FromProto(const v1::TokenIds& proto) {
  return {proto.ids().begin(), proto.ids().end()};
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

void SetAllButChoices(const GenerationUpdate& update, v1::GenerateResponse& response) {
  SetSharedFields(update, response);
}

void SetAllButChoices(const GenerationUpdate& update, v1::GenerateStreamResponse& response) {
  SetSharedFields(update, response);
  response.set_session_revision(update.session_revision);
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
