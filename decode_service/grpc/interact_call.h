#pragma once

#include <grpcpp/server_context.h>
#include <grpcpp/support/server_callback.h>

#include "common/server/call_gate.h"
#include "decode_service/serving/serving.h"
#include "kvrelay/v1/inference.pb.h"

namespace kvrelay {

using InteractReactor = grpc::ServerBidiReactor<v1::InteractRequest, v1::InteractResponse>;

// Serves one Interact call, whose first message must come within `stall_timeout`. The reactor
// deletes itself.
InteractReactor* StartInteract(Serving& serving, const CallGate& gate,
                               grpc::CallbackServerContext& context, Duration stall_timeout);

}  // namespace kvrelay
