#include "common/server/server_call.h"

#include "common/base/random.h"
#include "common/base/refusals.h"
#include "common/base/status.h"
#include "common/net/convert.h"
#include "common/net/grpc_setup.h"

namespace kvrelay {

absl::StatusOr<Caller> Admit(const CallGate& gate, CallGate::Audience audience,
                             const grpc::CallbackServerContext& context) {
  const auto header = [&metadata = context.client_metadata()](const char* name) {
    const auto found = metadata.find(name);
    return found == metadata.end() ? std::string()
                                   : std::string(found->second.begin(), found->second.end());
  };
  // Over TLS a browser speaks HTTP/2, so a web page can post to this port too. It cannot add a key,
  // so only calls without one need the check.
  if (header("authorization").empty()) KVRELAY_RETURN_IF_ERROR(gate.CheckOrigin(header("origin")));
  KVRELAY_ASSIGN_OR_RETURN(Caller caller, gate.Admit(audience, header));
  KVRELAY_RETURN_IF_ERROR(SetIdempotencyKey(header(kIdempotencyKey), caller));
  const auto time_left = context.deadline() - std::chrono::system_clock::now();
  if (time_left < std::chrono::days(1)) caller.deadline = Clock::now() + time_left;
  return caller;
}

grpc::Status Conclude(grpc::CallbackServerContext& context, const absl::Status& status) {
  // Never destroyed, since gRPC's threads may outlive main().
  static const auto* const worker_id = new std::string(RandomId());
  context.AddTrailingMetadata(kWorkerIdTrailer, *worker_id);
  if (const auto hint = RetryHintOf(status))
    context.AddTrailingMetadata(kRetryTrailer, Cat(1000 * hint->count()));
  return ToGrpc(status);
}

grpc::ServerUnaryReactor* ReplyAfter(const CallGate& gate, CallGate::Audience audience,
                                     grpc::CallbackServerContext& context, WorkQueue& threads,
                                     UnaryWork work) {
  struct Call final : grpc::ServerUnaryReactor {
    void OnCancel() override { cancelled.request_stop(); }
    void OnDone() override { delete this; }

    Caller caller;
    std::stop_source cancelled;
  };
  return IfAdmitted(gate, audience, context, [&](Caller caller) -> grpc::ServerUnaryReactor* {
    auto* const call = new Call;
    call->caller = std::move(caller);
    auto task = [call, &context, work = std::move(work)]() mutable {
      call->Finish(Conclude(context, work(call->caller, call->cancelled.get_token())));
    };
    if (!threads.Submit(std::move(task), call->caller.tenant))
      call->Finish(Conclude(context, TooManyCalls()));
    return call;
  });
}

}  // namespace kvrelay
