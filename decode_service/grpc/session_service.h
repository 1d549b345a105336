#pragma once

#include <memory>

#include "decode_service/grpc/generate_call.h"

namespace grpc {
class Service;
}

namespace kvrelay {

class SessionFleet;

inline constexpr char kSessionServiceName[] = "kvrelay.v1.SessionService";

// What `context` refers to must outlive the service's calls.
std::unique_ptr<grpc::Service> CreateSessionService(const GenerateContext& context,
                                                    SessionFleet& fleet);

}  // namespace kvrelay
