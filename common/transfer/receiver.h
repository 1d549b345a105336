#pragma once

#include <string>

#include "common/engine/kv_source.h"
#include "common/model/model.h"
#include "common/transfer/transport.h"

namespace kvrelay {

// Two deadlines, since a busy peer is not a broken one.
struct HandoffTimeouts {
  // Without any message. A live peer sends heartbeats while it queues and computes.
  Duration stall = std::chrono::seconds(10);
  // With heartbeats, but no KV.
  Duration queue = std::chrono::seconds(120);
};

struct ReceiveResult {
  ImportResult import;
  // Both are empty if the peer never said hello.
  std::string boot_id;
  std::string numerics_id;
};

// The decode worker's half of a hand-off: asks for the KV, verifies each chunk and writes it to the
// lent pages. Blocks until the hand-off is over or `import.stop` fires.
ReceiveResult ReceiveKv(const KvImport& import, const Fingerprint& fingerprint,
                        ReceivingTransport& transport, const HandoffTimeouts& timeouts);

}  // namespace kvrelay
