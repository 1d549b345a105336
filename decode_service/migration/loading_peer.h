#pragma once

#include <memory>

#include "common/worker/run.h"
#include "decode_service/sessions/session.h"

namespace kvrelay {

// Answers the peers while this worker loads its model. They can give a name, or say that a session
// does not exist, only once every worker has said that it has no such session. This says so of all
// that are not on the worker's disk, so that only those are unavailable meanwhile.
std::unique_ptr<StandIn> CreateLoadingPeer(const SessionOptions& options, const CallGate& gate);

}  // namespace kvrelay
