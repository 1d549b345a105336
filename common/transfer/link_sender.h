#pragma once

#include "common/transfer/link_hub.h"
#include "common/transfer/transport.h"

namespace kvrelay {

// The prefill worker's half of the offers in one hand-off.
class LinkSender {
 public:
  // A transfer may take `timeout`, and an answer `stall_timeout` beyond that.
  LinkSender(LinkHub& hub, SendingTransport& transport, std::string peer, Duration timeout,
             Duration stall_timeout)
      : hub_(hub),
        transport_(transport),
        peer_(std::move(peer)),
        timeout_(timeout),
        stall_timeout_(stall_timeout) {}

  // Sends chunks that fit a parcel, making the link first if need be. Returns whether they arrived;
  // if not, they are still to be sent. Fails only if the hand-off is over.
  absl::StatusOr<bool> Send(KvStore& store, std::span<const KvSlots> chunks, DType dtype);

 private:
  // Null if there is none to be had for now.
  absl::StatusOr<std::shared_ptr<Link>> Connect();
  absl::StatusOr<bool> Offer(v1::LinkOffer offer, LinkHub::Transfer transfer);
  absl::StatusOr<v1::LinkAnswer> ReceiveAnswer(Duration wait);

  LinkHub& hub_;
  SendingTransport& transport_;
  const std::string peer_;
  const Duration timeout_;
  const Duration stall_timeout_;
};

}  // namespace kvrelay
