#pragma once

#include <cstdint>
#include <memory>

#include "common/base/histogram.h"
#include "common/server/call_gate.h"
#include "common/server/grpc_server.h"
#include "common/transfer/sender.h"

namespace kvrelay {

// Serves kvrelay.v1.PrefillService from an engine. Its destructor waits for the calls in flight.
// Thread-safe.
class PrefillServer {
 public:
  struct Totals {
    int64_t num_handoffs = 0;
    int64_t num_failures = 0;
    int64_t num_refused = 0;  // For overload, before they reached the engine.
    int64_t num_bytes_sent = 0;
    Histogram durations;
  };

  // `engine` and `gate` must outlive the result. `max_requests` is the engine's.
  static std::unique_ptr<PrefillServer> Create(Engine& engine, const CallGate& gate,
                                               const SenderOptions& options, int max_requests);
  virtual ~PrefillServer() = default;

  virtual NamedService service() = 0;
  virtual Totals totals() const = 0;
};

}  // namespace kvrelay
