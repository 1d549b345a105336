#pragma once

#include <memory>

#include "common/worker/run.h"
#include "decode_service/sessions/session.h"

namespace kvrelay {

// Answers the peers while this worker loads its model. A peer can give out a name, or say that a
// session does not exist, only once every worker has said that it has no such session. The result
// says so for every session that is not on this worker's disk, so only the worker's own sessions
// are unavailable meanwhile.
std::unique_ptr<StandIn> CreateLoadingPeer(const SessionOptions& options, const CallGate& gate);

}  // namespace kvrelay
