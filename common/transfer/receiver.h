#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <stop_token>
#include <string>

#include "common/engine/kv_source.h"
#include "common/format/fingerprint.h"
#include "common/model/layer_range.h"
#include "common/transfer/transport.h"

namespace kvrelay {

class CommunicatorPool;
class ResidualPipe;

struct ReceiverOptions {
  // The longest wait for any message. A live peer sends heartbeats while it queues and computes.
  Duration stall_timeout{};
  // The longest wait for KV while heartbeats arrive. It is separate, as a busy peer is not broken.
  Duration queue_timeout{};
  // Chunks come in this type, at a loss of precision, if it is smaller than both workers' caches'.
  std::optional<DType> wire_dtype;
  CommunicatorPool* communicators = nullptr;  // null if chunks go over gRPC alone
  std::string numerics_id;                    // this worker's
  int hidden_size = 0;                        // needed only for residuals
};

// The part of an import that one call is to bring.
struct HandoffPart {
  SlotRange positions;
  // Whether the peer may be sent the KV before `positions`, which must then be in place.
  bool offers_history = false;
  std::stop_token stop;
  // If set, it is told each position up to which the KV has arrived.
  std::function<void(int)> on_progress;

  // The rest is for a stage of a shared prompt. See PrefillStage in prefill.proto.
  LayerRange layers;
  int step_tokens = 0;
  ResidualPipe* input = nullptr;          // for a stage without the first layer
  std::function<void(Residuals)> output;  // for a stage without the last

  static HandoffPart AllOf(const KvImport& import) {
    return {{import.first_position, static_cast<int>(import.tokens.size())},
            import.offers_history,
            import.stop};
  }
};

struct ReceiveResult {
  // Its `num_tokens` counts from the start of the part. For a stage that has given or taken
  // residuals, they are the tokens that have that stage's own layers.
  ImportResult import;
  // Both are empty if the peer never said hello.
  std::string boot_id;
  std::string numerics_id;
  // As in PrefillEnd.
  int64_t num_queued_tokens = 0;
  double seconds_per_token = 0;
};

// The decode worker's half of a hand-off: asks for the KV, verifies each chunk and writes it to the
// pinned pages. Blocks until the hand-off is over or `part.stop` fires. `fingerprint` is that of
// the KV that is wanted.
ReceiveResult ReceiveKv(const KvImport& import, const HandoffPart& part,
                        const Fingerprint& fingerprint, ReceivingTransport& transport,
                        const ReceiverOptions& options);

}  // namespace kvrelay
