#pragma once

#include "common/transfer/link_hub.h"
#include "common/transfer/protocol.h"
#include "common/transfer/transport.h"

namespace kvrelay {

// The decode worker's half of the offers in one hand-off.
class LinkReceiver {
 public:
  LinkReceiver(LinkHub& hub, ReceivingTransport& transport, std::string peer,
               Duration stall_timeout)
      : hub_(hub), transport_(transport), peer_(std::move(peer)), stall_timeout_(stall_timeout) {}

  // Answers `offer`, and writes its chunks to `sink` if they arrive whole. Adds their size to
  // `size_bytes`. Fails only if the hand-off is over.
  absl::Status Take(const v1::LinkOffer& offer, DType dtype, ChunkSink& sink, int64_t& size_bytes);

 private:
  absl::Status Answer(v1::LinkAnswer::Kind kind, const absl::Status& problem = {});

  LinkHub& hub_;
  ReceivingTransport& transport_;
  const std::string peer_;
  const Duration stall_timeout_;
};

}  // namespace kvrelay
