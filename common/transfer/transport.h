#pragma once

#include <absl/status/status.h>

#include "common/base/clock.h"
#include "kvrelay/v1/prefill.pb.h"

namespace kvrelay {

// One side of one hand-off. It moves messages and knows nothing of their meaning. One thread sends
// and receives; after the first failure, the hand-off is over. Destroying it ends the hand-off.
template <typename Outgoing, typename Incoming>
class KvTransport {
 public:
  virtual ~KvTransport() = default;

  // Blocks while the peer is behind. Both fail with DEADLINE_EXCEEDED at `deadline`.
  virtual absl::Status Send(const Outgoing& message, TimePoint deadline) = 0;
  // Fails once the peer has ended the hand-off: with the peer's own error, if it gave one.
  virtual absl::Status Receive(Incoming& message, TimePoint deadline) = 0;

  // Any thread. Makes the calls above fail promptly, now and later.
  virtual void Cancel() = 0;
};

using ReceivingTransport = KvTransport<v1::PrefillRequest, v1::PrefillResponse>;  // decode's side
using SendingTransport = KvTransport<v1::PrefillResponse, v1::PrefillRequest>;    // prefill's side

}  // namespace kvrelay
