#pragma once

#include <absl/status/status.h>

#include <string_view>
#include <vector>

#include "common/base/clock.h"
#include "common/transfer/staging.h"
#include "kvrelay/v1/prefill.pb.h"

namespace kvrelay {

// One side of one hand-off. It moves messages and knows nothing of their meaning. One thread sends
// and receives; after the first failure, the hand-off is over. Destroying it ends the hand-off.
template <typename Sent, typename Received>
class KvTransport {
 public:
  using Outgoing = Sent;
  using Incoming = Received;

  virtual ~KvTransport() = default;

  // Blocks while the peer is behind. Both fail with DEADLINE_EXCEEDED at `deadline`.
  virtual absl::Status Send(const Outgoing& message, TimePoint deadline) = 0;
  // Fails once the peer has ended the hand-off: with the peer's own error, if it gave one.
  virtual absl::Status Receive(Incoming& message, TimePoint deadline) = 0;

  // Any thread. Makes the calls above fail promptly, now and later.
  virtual void Cancel() = 0;
};

// The decode worker's side.
class ReceivingTransport : public KvTransport<v1::PrefillRequest, v1::PrefillResponse> {
 public:
  // The payload of the chunk that Receive() has just put into `message`, in pieces that are valid
  // until the next Receive(). To save a copy, a transport may keep the payload in its own buffers,
  // and leave it out of the message.
  virtual std::vector<std::string_view> PayloadOf(const Incoming& message) const {
    return {message.chunk().payload()};
  }
};

// The prefill worker's side.
class SendingTransport : public KvTransport<v1::PrefillResponse, v1::PrefillRequest> {
 public:
  // Sends `header`, a chunk without a payload, with `payload`. Returns once the chunk is on its
  // way, so that the next can be gathered meanwhile; if it then fails, so does the next call.
  virtual absl::Status SendChunk(const v1::KvChunk& header, Staged payload, TimePoint deadline) = 0;
};

}  // namespace kvrelay
