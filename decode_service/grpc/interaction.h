#pragma once

#include <grpcpp/support/server_callback.h>

#include "decode_service/grpc/generate_call.h"

namespace kvrelay {

using InteractReactor = grpc::ServerBidiReactor<v1::InteractRequest, v1::InteractResponse>;

// One Interact call. The reactor deletes itself.
InteractReactor* StartInteraction(const GenerateContext& context,
                                  grpc::CallbackServerContext& call);

}  // namespace kvrelay
