#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "common/engine/kv_source.h"
#include "common/format/fingerprint.h"
#include "common/transfer/transport.h"

namespace kvrelay {

class CommunicatorPool;

struct ReceiverOptions {
  // The longest wait for any message. A live peer sends heartbeats while it queues and computes.
  Duration stall_timeout{};
  // The longest wait for KV while heartbeats arrive. It is separate, as a busy peer is not broken.
  Duration queue_timeout{};
  // Chunks come in this type, at a loss of precision, if it is smaller than both workers' caches'.
  std::optional<DType> wire_dtype;
  CommunicatorPool* communicators = nullptr;  // null if chunks go over gRPC alone
  std::string numerics_id;                    // this worker's
};

struct ReceiveResult {
  ImportResult import;
  // Both are empty if the peer never said hello.
  std::string boot_id;
  std::string numerics_id;
  // As in PrefillEnd.
  int64_t num_queued_tokens = 0;
  double seconds_per_token = 0;
};

// The decode worker's half of a hand-off: asks for the KV, verifies each chunk and writes it to the
// pinned pages. Blocks until the hand-off is over or `import.stop` fires. `fingerprint` is that of
// the KV that is wanted.
ReceiveResult ReceiveKv(const KvImport& import, const Fingerprint& fingerprint,
                        ReceivingTransport& transport, const ReceiverOptions& options);

}  // namespace kvrelay
