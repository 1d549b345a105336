#pragma once

#include <absl/status/status.h>

#include <cstdint>
#include <stop_token>
#include <string>

#include "common/engine/engine.h"
#include "common/transfer/transport.h"

namespace kvrelay {

class CommunicatorPool;

struct SenderOptions {
  std::string boot_id;
  std::string numerics_id;
  // How long the caller may take to send its request or to make room for a message.
  Duration stall_timeout{};
  // The largest payload, unless one token of one layer is larger.
  int64_t chunk_bytes = 1 << 20;
  CommunicatorPool* communicators = nullptr;  // null if chunks go over gRPC alone
};

struct SendResult {
  absl::Status status;
  std::string request_id;
  int64_t size_bytes = 0;
};

// The prefill worker's half of a hand-off: has `engine` compute the prompt, and sends each layer's
// KV as soon as it is written. Blocks until the hand-off is over or `hung_up` fires.
SendResult SendKv(Engine& engine, SendingTransport& transport, const SenderOptions& options,
                  const std::stop_token& hung_up);

}  // namespace kvrelay
