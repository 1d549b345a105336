// One Generate or GenerateStream call, from its request to its status. The reactors delete
// themselves, and cancel the generation when the caller goes away.
#pragma once

#include <grpcpp/server_context.h>
#include <grpcpp/support/server_callback.h>

#include "common/base/work_queue.h"
#include "common/engine/generator.h"
#include "common/server/call_gate.h"
#include "decode_service/serving/prompt_encoder.h"
#include "decode_service/sessions/sessions.h"
#include "kvrelay/v1/inference.pb.h"

namespace kvrelay {

struct GenerateContext {
  const PromptEncoder& encoder;
  const Generator& generator;
  Sessions& sessions;
  WorkQueue& text_work;     // tokenising a long prompt must not hold up gRPC's own threads
  WorkQueue& session_work;  // a thread for each call on a session
  WorkQueue& interactions;  // apart from those, since they may idle for long
  Duration stall_timeout;
  const CallGate& gate;
};

grpc::ServerUnaryReactor* StartUnaryGenerate(const GenerateContext& context,
                                             grpc::CallbackServerContext& call,
                                             const v1::GenerateRequest& request,
                                             v1::GenerateResponse& response);

using StreamReactor = grpc::ServerWriteReactor<v1::GenerateStreamResponse>;

StreamReactor* StartStreamingGenerate(const GenerateContext& context,
                                      grpc::CallbackServerContext& call,
                                      const v1::GenerateRequest& request);

}  // namespace kvrelay
