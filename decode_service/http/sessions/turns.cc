#include "decode_service/http/sessions/turns.h"

#include <functional>
#include <memory>
#include <stop_token>
#include <utility>

#include "common/base/status.h"
#include "common/base/utf8.h"
#include "common/server/http_errors.h"
#include "decode_service/grpc/generation_proto.h"
#include "decode_service/http/call.h"
#include "decode_service/http/sessions/proto_json.h"
#include "decode_service/serving/reply_limits.h"

namespace kvrelay::http::sessions {
namespace {

// The choices are in their wire format, so the response is parsed again before it is printed.
template <typename Response>
absl::StatusOr<std::string> JsonWithChoices(Response response, EncodedChoices& choices) {
  choices.MoveTo(response);
  response.mutable_usage()->set_fallback(ToValidUtf8(response.usage().fallback()));
  Response parsed;
  if (!parsed.ParseFromString(response.SerializeAsString())) {
    return absl::InternalError("the reply has text that is not valid UTF-8");
  }
  return ToJson(parsed);
}

class TurnEventWriter final : public EventWriter {
 public:
  void Note(int /*prompt*/, GenerationUpdate& update) override {
    SetAllButChoices(update, totals_);
  }

  void Write(int /*prompt*/, const ChoiceStep& step, Events& events) override {
    EncodedChoices choices;
    choices.Add(step);
    absl::StatusOr<std::string> json = JsonWithChoices(totals_, choices);
    if (!json.ok()) return Fail(FailureOf(json.status()), events);
    events.Add("", *std::move(json));
  }

  void End(Events& events) override { events.Add("", "[DONE]"); }
  void Fail(const HttpFailure& failure, Events& events) override {
    events.Add("", OpenAiError(failure));
  }

 private:
  v1::GenerateStreamResponse totals_;
};

// Protobuf prints a message in one go, which for a large one would hold up the server's thread. So
// this reply is made on the turn's own thread, and not by a BodyWriter.
absl::Status AnswerWhole(const Inference& inference, const ApiRequest& request,
                         const GenerateRequest& turn) {
  std::stop_source cancel;
  const std::stop_callback on_hang_up(request.exchange->hung_up(), [&] { cancel.request_stop(); });
  v1::GenerateResponse response;
  EncodedChoices choices;
  int64_t num_entries = 0;
  absl::Status status;
  const auto gather = [&](const GenerationUpdate& update) {
    if (!status.ok()) return;
    if (!update.steps.empty()) SetAllButChoices(update, response);
    for (const ChoiceStep& step : update.steps) {
      choices.Add(step);
      num_entries += EntriesOf(step);
    }
    status = update.outcome.value_or(ValidateReplySize(num_entries));
    if (!status.ok()) cancel.request_stop();
  };
  inference.Generate(request.caller, turn, Delivery::kWhole, gather, cancel.get_token());
  KVRELAY_RETURN_IF_ERROR(status);
  KVRELAY_ASSIGN_OR_RETURN(std::string json, JsonWithChoices(std::move(response), choices));
  request.exchange->Reply(
      {200, std::move(json), kJsonType, {{"X-Request-Id", turn.params.request_id}}});
  return absl::OkStatus();
}

}  // namespace

absl::Status TakeTurn(const Inference& inference, const ApiRequest& request, Fields& body) {
  CallPlan plan(request, body);
  v1::GenerateRequest proto;
  KVRELAY_RETURN_IF_ERROR(ReadMessage(request, body, proto));
  KVRELAY_ASSIGN_OR_RETURN(GenerateRequest turn, FromProto(proto));
  // Without a session, Generate() would return before its last update.
  if (!turn.is_turn()) return InvalidArgument("session_id must be that of the path");
  KVRELAY_RETURN_IF_ERROR(plan.Prepare(turn));
  if (!plan.streams()) return AnswerWhole(inference, request, turn);
  const CallInlet call = StartCall(std::move(plan), std::make_unique<TurnEventWriter>());
  inference.Generate(request.caller, turn, Delivery::kStreamed, call.SinkOfOnlyPrompt(),
                     call.cancel);
  return absl::OkStatus();
}

}  // namespace kvrelay::http::sessions
