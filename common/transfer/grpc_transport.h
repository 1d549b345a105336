// The two sides of a hand-off over one gRPC stream.
#pragma once

#include <absl/functional/any_invocable.h>
#include <absl/status/status.h>

#include <memory>
#include <stop_token>

#include "common/base/work_queue.h"
#include "common/net/grpc_setup.h"
#include "common/transfer/transport.h"
#include "kvrelay/v1/prefill.grpc.pb.h"

namespace kvrelay {

// Starts a Prefill call.
std::unique_ptr<ReceivingTransport> CallOverGrpc(std::shared_ptr<grpc::Channel> channel,
                                                 const Credentials& credentials = {},
                                                 const std::string& traceparent = "");

// The generated service, with a Prefill() that takes and gives serialised messages.
using RawPrefillService = v1::PrefillService::WithRawCallbackMethod_Prefill<
    v1::PrefillService::WithCallbackMethod_Inspect<v1::PrefillService::Service>>;
using RawReactor = grpc::ServerBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer>;

// `hung_up` fires when the caller has gone. The result becomes the call's status.
using HandoffHandler =
    absl::AnyInvocable<absl::Status(SendingTransport& transport, std::stop_token hung_up)>;

// Answers a Prefill call by running `handler` on `threads`. The reactor deletes itself.
RawReactor* AnswerOverGrpc(grpc::CallbackServerContext& context, WorkQueue& threads,
                           HandoffHandler handler);

}  // namespace kvrelay
