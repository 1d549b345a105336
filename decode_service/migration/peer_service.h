#pragma once

#include <memory>

#include "decode_service/migration/session_fleet.h"

namespace kvrelay {

inline constexpr char kPeerServiceName[] = "kvrelay.v1.PeerService";

// Returns the PeerService of peer.proto. The arguments must outlive it, and its destructor waits
// for its calls.
std::unique_ptr<grpc::Service> CreatePeerService(Sessions& sessions, SessionFleet& fleet,
                                                 const RoleContext& context);

}  // namespace kvrelay
