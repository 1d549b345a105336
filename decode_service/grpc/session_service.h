#pragma once

#include <memory>

#include "common/worker/worker.h"
#include "decode_service/serving/serving.h"

namespace grpc {
class Service;
}

namespace kvrelay {

class SessionFleet;

inline constexpr char kSessionServiceName[] = "kvrelay.v1.SessionService";

// The result must outlive the calls on the threads of `serving`. It uses `sessions` and `fleet`
// only to describe sessions, in the messages in which peers describe theirs.
std::unique_ptr<grpc::Service> CreateSessionService(Serving& serving, const Sessions& sessions,
                                                    SessionFleet& fleet,
                                                    const RoleContext& context);

}  // namespace kvrelay
