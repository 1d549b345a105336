// The first and the last step of every gRPC call that a worker answers: admission, and the status.
#pragma once

#include <absl/functional/any_invocable.h>
#include <grpcpp/server_context.h>
#include <grpcpp/support/server_callback.h>

#include <stop_token>

#include "common/base/work_queue.h"
#include "common/server/call_gate.h"

namespace kvrelay {

absl::StatusOr<Caller> Admit(const CallGate& gate, CallGate::Audience audience,
                             const grpc::CallbackServerContext& context);

// Returns the status to finish a call with. Adds the trailers: the worker's id, and the retry hint
// if `status` has one.
grpc::Status Conclude(grpc::CallbackServerContext& context, const absl::Status& status);

// Ends a call at once with `status`. The returned reactor deletes itself.
template <typename Reactor = grpc::ServerUnaryReactor>
Reactor* ReplyNow(grpc::CallbackServerContext& context, const absl::Status& status) {
  struct Call final : Reactor {
    void OnDone() override { delete this; }
  };
  auto* const call = new Call;
  call->Finish(Conclude(context, status));
  return call;
}

// Returns `start(caller)` if the gate admits the call, and otherwise a reactor that refuses it.
template <typename Start>
auto* IfAdmitted(const CallGate& gate, CallGate::Audience audience,
                 grpc::CallbackServerContext& context, Start start) {
  using Reactor = std::remove_pointer_t<std::invoke_result_t<Start, Caller>>;
  absl::StatusOr<Caller> caller = Admit(gate, audience, context);
  return caller.ok() ? start(*std::move(caller)) : ReplyNow<Reactor>(context, caller.status());
}

// The body of a unary call. The stop token fires if the caller goes away.
using UnaryWork = absl::AnyInvocable<absl::Status(const Caller&, const std::stop_token&)>;

// Answers a unary call that the gate admits with the result of `work`, which runs on `threads`.
grpc::ServerUnaryReactor* ReplyAfter(const CallGate& gate, CallGate::Audience audience,
                                     grpc::CallbackServerContext& context, WorkQueue& threads,
                                     UnaryWork work);

}  // namespace kvrelay
