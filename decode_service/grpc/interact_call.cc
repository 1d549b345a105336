#include "decode_service/grpc/interact_call.h"

#include <chrono>
#include <optional>

#include "common/base/status.h"
#include "common/server/blocking_call.h"
#include "decode_service/grpc/generation_proto.h"

namespace kvrelay {
namespace {

using InteractCall = BlockingCall<InteractReactor, v1::InteractRequest, v1::InteractResponse>;

// How long a caller may take to read, or to run a tool.
constexpr std::chrono::minutes kCallerTimeout(10);

class GrpcInteractionChannel final : public InteractionChannel {
 public:
  explicit GrpcInteractionChannel(InteractCall& call) : call_(call) {}

  absl::StatusOr<bool> AwaitReadOrWake() override { return call_.AwaitReadOrWake(kCallerTimeout); }
  absl::Status AwaitWake() override { return call_.AwaitWake(kCallerTimeout); }
  void Wake() override { call_.Wake(); }

  absl::StatusOr<std::optional<Injection>> Read() override {
    v1::InteractRequest message;
    KVRELAY_ASSIGN_OR_RETURN(const bool is_open, call_.Read(message, kCallerTimeout));
    if (!is_open) return std::nullopt;
    const v1::Injection& proto = message.inject();
    Injection injection{.text = proto.text(), .tokens = FromProto(proto.token_ids())};
    if (proto.has_token_position()) injection.token_position = proto.token_position();
    if (proto.has_text_offset()) injection.text_offset = proto.text_offset();
    return injection;
  }

  absl::Status Write(const GenerationUpdate& update) override {
    v1::InteractResponse response;
    SetAllButChoices(update, *response.mutable_piece());
    EncodedChoices choices;
    for (const ChoiceStep& step : update.steps) choices.Add(step);
    choices.MoveTo(*response.mutable_piece());
    return call_.Write(response, kCallerTimeout);
  }

  absl::Status Write(const Injected& injected) override {
    v1::InteractResponse response;
    v1::Injected& proto = *response.mutable_injected();
    proto.set_token_position(injected.token_position);
    proto.set_text_offset(injected.text_offset);
    proto.mutable_token_ids()->Add(injected.tokens.begin(), injected.tokens.end());
    proto.set_text(injected.text);
    return call_.Write(response, kCallerTimeout);
  }

 private:
  InteractCall& call_;
};

}  // namespace

InteractReactor* StartInteract(Serving& serving, const CallGate& gate,
                               grpc::CallbackServerContext& context, Duration stall_timeout) {
  const auto handler = [&serving, stall_timeout](InteractCall& call) -> absl::Status {
    v1::InteractRequest message;
    KVRELAY_RETURN_IF_ERROR(call.Read(message, stall_timeout).status());
    if (!message.has_start()) return InvalidArgument("an interaction must begin with `start`");
    KVRELAY_ASSIGN_OR_RETURN(const GenerateRequest request, FromProto(message.start()));
    GrpcInteractionChannel channel(call);
    return serving.inference().Interact(call.caller(), request, channel, call.cancelled());
  };
  return InteractCall::Start(gate, CallGate::kClient, context, serving.interaction_threads(),
                             handler);
}

}  // namespace kvrelay
