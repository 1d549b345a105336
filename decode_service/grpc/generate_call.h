// One Generate or GenerateStream call, from its request to its status. The reactors delete
// themselves, and cancel the generation when the caller goes away.
#pragma once

#include <grpcpp/server_context.h>
#include <grpcpp/support/server_callback.h>

#include "common/server/call_gate.h"
#include "decode_service/serving/serving.h"
#include "kvrelay/v1/inference.pb.h"

namespace kvrelay {

grpc::ServerUnaryReactor* StartUnaryGenerate(Serving& serving, const CallGate& gate,
                                             grpc::CallbackServerContext& call,
                                             const v1::GenerateRequest& request,
                                             v1::GenerateResponse& response);

using StreamReactor = grpc::ServerWriteReactor<v1::GenerateStreamResponse>;

StreamReactor* StartStreamingGenerate(Serving& serving, const CallGate& gate,
                                      grpc::CallbackServerContext& call,
                                      const v1::GenerateRequest& request);

}  // namespace kvrelay
