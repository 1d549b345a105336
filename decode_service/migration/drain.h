// Moves a worker's sessions to its peers before it exits. This is only the policy: which session is
// offered to whom, and for how long. Each move is a takeover or a bulk takeover.
#pragma once

#include <cstdint>
#include <stop_token>

#include "common/base/clock.h"
#include "common/server/call_gate.h"
#include "decode_service/migration/migrator.h"
#include "decode_service/migration/peers.h"
#include "decode_service/sessions/sessions.h"

namespace kvrelay {

struct DrainContext {
  Sessions& sessions;
  Peers& peers;
  Migrator& migrator;
  const CallGate& gate;  // It must be closed.
  Duration stall_timeout;
  Duration drain_time;  // From the start of the drain to --drain-timeout.
};

// Returns whether the worker has no session left. Otherwise it logs what is left, and why. Stored
// responses are offered last, and do not count.
bool DrainSessions(const DrainContext& context, const std::stop_token& stop);

// Counts the sessions that still need this worker. A fence is among them, because its taker cannot
// use the session until it has heard of the fence.
int64_t CountSessionsLeft(const SessionTable& table);

}  // namespace kvrelay
