#include <absl/strings/escaping.h>

#include <utility>

#include "common/base/random.h"
#include "common/base/status.h"
#include "common/transfer/nccl/nccl_chunks.h"

namespace kvrelay {
namespace {

constexpr size_t kMaxChunksPerTransfer = 256;
constexpr size_t kMaxProblemBytes = 256;

std::string ProblemOf(const v1::LinkAnswer& answer) {
  return Cat("there, ", absl::CEscape(answer.problem().substr(0, kMaxProblemBytes)));
}

class NcclSender final : public ChunkSender {
 public:
  NcclSender(CommunicatorPool& pool, const v1::LinkEnd& peer, SendingTransport& transport,
             const ChunkSenderOptions& options, Duration timeout)
      : pool_(pool),
        peer_(peer.worker_id()),
        lanes_(pool.LanesTo(peer)),
        transport_(transport),
        dtype_(options.dtype),
        timeout_(timeout),
        stall_timeout_(options.stall_timeout),
        fallback_(CreateStreamSender(transport, options)) {}

  bool CanBatch(const KvStore& store, std::span<const KvSlots> chunks) const override {
    return chunks.size() <= kMaxChunksPerTransfer &&
           lanes_.CanCarry(store.geometry(), chunks, dtype_);
  }

  absl::Status Send(KvStore& store, std::span<const KvSlots> chunks, int64_t& size_bytes) override {
    KVRELAY_ASSIGN_OR_RETURN(const bool has_arrived, TrySend(store, chunks));
    if (!has_arrived) return fallback_->Send(store, chunks, size_bytes);
    const int64_t payload_bytes = PayloadBytes(store, chunks, dtype_);
    size_bytes += payload_bytes;
    pool_.totals().size_bytes += payload_bytes;
    return absl::OkStatus();
  }

 private:
  // All three fail only if the hand-off is over. The first returns whether the chunks arrived, and
  // the second whether the peer is ready for them.
  absl::StatusOr<bool> TrySend(KvStore& store, std::span<const KvSlots> chunks);
  absl::StatusOr<bool> Offer(v1::LinkOffer offer, const CommunicatorPool::Transfer& transfer);
  // Starts to make a communicator with the peer, for later hand-offs, if there may be one now.
  absl::Status Invite();
  absl::StatusOr<v1::LinkAnswer> ReceiveAnswer(Duration wait);

  CommunicatorPool& pool_;
  const std::string peer_;
  const Lanes lanes_;
  SendingTransport& transport_;
  const DType dtype_;
  const Duration timeout_;
  const Duration stall_timeout_;
  const std::unique_ptr<ChunkSender> fallback_;
  bool has_invited_ = false;
};

absl::StatusOr<bool> NcclSender::TrySend(KvStore& store, std::span<const KvSlots> chunks) {
  if (has_invited_ || !CanBatch(store, chunks)) return false;
  const std::shared_ptr<PeerCommunicator> communicator = pool_.table().Find(peer_, Clock::now());
  if (!communicator) KVRELAY_RETURN_IF_ERROR(Invite());
  if (!communicator || !communicator->is_connected || communicator->lanes != lanes_) return false;
  std::shared_ptr<LaneBuffers> buffer = pool_.TakeStagingBuffer();
  if (!buffer) return false;
  buffer->Plan(store, chunks, dtype_, lanes_);
  buffer->Gather();
  v1::LinkOffer offer;
  offer.set_checksum(buffer->Checksum());
  for (const KvSlots& slots : chunks) {
    v1::KvChunk& header = *offer.add_chunks();
    header.set_layer(slots.layer);
    header.set_num_heads(ChunkHeads(store.geometry().ShapeOf(slots.layer)));
    header.set_first_position(slots.first);
    header.set_num_tokens(slots.count);
  }
  CommunicatorPool::DeviceLock lock = pool_.TryLock();
  if (!lock || pool_.table().Find(peer_, Clock::now()) != communicator) return false;
  CommunicatorPool::Transfer transfer{std::move(lock), std::move(buffer), communicator};
  KVRELAY_ASSIGN_OR_RETURN(const bool is_ready, Offer(std::move(offer), transfer));
  if (!is_ready) return false;

  const absl::Status moved = pool_.Move(transfer, Clock::now() + timeout_);
  if (!moved.ok()) pool_.Fail(communicator, moved);
  transfer = {};
  KVRELAY_ASSIGN_OR_RETURN(const v1::LinkAnswer outcome, ReceiveAnswer(timeout_ + stall_timeout_));
  const bool has_arrived = outcome.kind() == v1::LinkAnswer::KIND_ARRIVED;
  if (moved.ok() && !has_arrived) pool_.Fail(communicator, absl::DataLossError(ProblemOf(outcome)));
  if (has_arrived) pool_.table().NoteSuccess(peer_);
  return has_arrived;
}

absl::Status NcclSender::Invite() {
  CommunicatorTable& table = pool_.table();
  if (!table.MayTry(peer_, Clock::now())) return absl::OkStatus();
  CommunicatorPool::Transfer probe{.buffer = pool_.TakeStagingBuffer()};
  if (!probe.buffer || !(probe.lock = pool_.TryLock())) return absl::OkStatus();
  // Another hand-off may have held the lock to do the same.
  if (table.Find(peer_, Clock::now()) || !table.MayTry(peer_, Clock::now()))
    return absl::OkStatus();
  has_invited_ = true;

  const absl::StatusOr<std::string> invitation = pool_.Invitation(lanes_, Clock::now() + timeout_);
  const auto communicator =
      invitation.ok() ? pool_.Add(peer_, RandomBits(), lanes_) : invitation.status();
  if (!communicator.ok()) {
    pool_.PassOver(peer_, MessageOf(communicator.status()));
    return absl::OkStatus();
  }
  probe.communicator = *communicator;
  probe.buffer->PlanProbe(lanes_);
  probe.buffer->Gather();
  v1::LinkOffer offer;
  offer.set_invitation(*invitation);
  offer.set_checksum(probe.buffer->Checksum());
  const absl::StatusOr<bool> is_ready = Offer(std::move(offer), probe);
  if (is_ready.value_or(true)) pool_.UseUpInvitation(lanes_);  // The peer may have dialled.
  if (is_ready.value_or(false)) {
    pool_.StartConnecting(std::move(probe), *invitation, /*checksum=*/std::nullopt);
  } else {
    pool_.Remove(probe.communicator);
  }
  return is_ready.status();
}

absl::StatusOr<bool> NcclSender::Offer(v1::LinkOffer offer,
                                       const CommunicatorPool::Transfer& transfer) {
  const std::shared_ptr<PeerCommunicator>& communicator = transfer.communicator;
  offer.set_link_id(communicator->id);
  offer.set_sequence(communicator->sequence);
  offer.set_timeout_ms(static_cast<int32_t>(ToMillis(timeout_)));
  v1::PrefillResponse message;
  *message.mutable_link_offer() = std::move(offer);
  // If the call breaks here, nothing is posted on this side. A receiver that has posted keeps its
  // lock until it gives up and drops the communicator, so no later buffer can meet that receive.
  KVRELAY_RETURN_IF_ERROR(transport_.Send(message, Clock::now() + stall_timeout_));
  KVRELAY_ASSIGN_OR_RETURN(const v1::LinkAnswer answer, ReceiveAnswer(stall_timeout_));
  if (answer.kind() == v1::LinkAnswer::KIND_READY) return true;
  if (answer.kind() == v1::LinkAnswer::KIND_REFUSED) pool_.PassOver(peer_, ProblemOf(answer));
  if (answer.kind() != v1::LinkAnswer::KIND_BUSY) pool_.Remove(communicator);
  return false;
}

absl::StatusOr<v1::LinkAnswer> NcclSender::ReceiveAnswer(Duration wait) {
  v1::PrefillRequest request;
  KVRELAY_RETURN_IF_ERROR(transport_.Receive(request, Clock::now() + wait));
  if (!request.has_link_answer()) return InvalidArgument("an offer needs a `link_answer`");
  return request.link_answer();
}

}  // namespace

std::unique_ptr<ChunkSender> CreateNcclSender(CommunicatorPool& pool, const v1::LinkEnd& peer,
                                              SendingTransport& transport,
                                              const ChunkSenderOptions& options, Duration timeout) {
  return std::make_unique<NcclSender>(pool, peer, transport, options, timeout);
}

}  // namespace kvrelay
