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
  NcclSender(CommunicatorPool& pool, std::string peer, SendingTransport& transport,
             const ChunkSenderOptions& options, Duration timeout)
      : pool_(pool),
        peer_(std::move(peer)),
        transport_(transport),
        dtype_(options.dtype),
        timeout_(timeout),
        stall_timeout_(options.stall_timeout),
        fallback_(CreateStreamSender(transport, options)) {}

  bool CanBatch(const KvStore& store, std::span<const KvSlots> chunks) const override {
    return chunks.size() <= kMaxChunksPerTransfer && FitStagingBuffer(store, chunks, dtype_);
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
  // These two return whether the transfer arrived, and fail only if the hand-off is over.
  absl::StatusOr<bool> TrySend(KvStore& store, std::span<const KvSlots> chunks);
  absl::StatusOr<bool> Offer(v1::LinkOffer offer, CommunicatorPool::Transfer transfer);
  // The communicator with the peer, which is made and probed if need be. Null if there can be none
  // for now.
  absl::StatusOr<std::shared_ptr<PeerCommunicator>> Connect();
  absl::StatusOr<v1::LinkAnswer> ReceiveAnswer(Duration wait);

  CommunicatorPool& pool_;
  const std::string peer_;
  SendingTransport& transport_;
  const DType dtype_;
  const Duration timeout_;
  const Duration stall_timeout_;
  const std::unique_ptr<ChunkSender> fallback_;
};

absl::StatusOr<bool> NcclSender::TrySend(KvStore& store, std::span<const KvSlots> chunks) {
  KVRELAY_ASSIGN_OR_RETURN(const std::shared_ptr<PeerCommunicator> communicator, Connect());
  std::shared_ptr<StagingBuffer> buffer = communicator ? pool_.TakeStagingBuffer() : nullptr;
  if (!buffer) return false;
  buffer->Plan(store, chunks, dtype_);
  buffer->Gather();
  v1::LinkOffer offer;
  offer.set_checksum(buffer->Checksum());
  for (const KvSlots& slots : chunks) {
    v1::KvChunk& header = *offer.add_chunks();
    header.set_layer(slots.layer);
    header.set_num_heads(store.geometry().num_heads);
    header.set_first_position(slots.first);
    header.set_num_tokens(slots.count);
  }
  CommunicatorPool::DeviceLock lock = pool_.TryLock();
  if (!lock || pool_.table().Find(peer_, Clock::now()) != communicator) return false;
  KVRELAY_ASSIGN_OR_RETURN(
      const bool has_arrived,
      Offer(std::move(offer), {std::move(lock), std::move(buffer), communicator}));
  if (has_arrived) pool_.table().NoteSuccess(peer_);
  return has_arrived;
}

absl::StatusOr<std::shared_ptr<PeerCommunicator>> NcclSender::Connect() {
  CommunicatorTable& table = pool_.table();
  if (auto found = table.Find(peer_, Clock::now()); found || !table.MayTry(peer_, Clock::now())) {
    return found;
  }
  // The lock is kept until the probe's outcome is known, so that nobody uses the communicator
  // before.
  CommunicatorPool::Transfer probe{.buffer = pool_.TakeStagingBuffer()};
  if (!probe.buffer || !(probe.lock = pool_.TryLock())) return nullptr;
  if (auto found = table.Find(peer_, Clock::now()); found || !table.MayTry(peer_, Clock::now())) {
    return found;
  }

  const absl::StatusOr<std::string> invitation = pool_.Invitation(Clock::now() + timeout_);
  const auto communicator = invitation.ok() ? pool_.Add(peer_, RandomBits()) : invitation.status();
  if (!communicator.ok()) {
    pool_.PassOver(peer_, MessageOf(communicator.status()));
    return nullptr;
  }
  probe.communicator = *communicator;
  probe.buffer->PlanProbe();
  probe.buffer->Gather();
  v1::LinkOffer offer;
  offer.set_invitation(*invitation);
  offer.set_checksum(probe.buffer->Checksum());
  const absl::StatusOr<bool> has_arrived = Offer(std::move(offer), probe);
  if (!has_arrived.value_or(false)) pool_.Remove(probe.communicator);
  if (!has_arrived.ok()) pool_.UseUpInvitation();  // the peer may have dialled
  KVRELAY_RETURN_IF_ERROR(has_arrived.status());
  if (!*has_arrived) return nullptr;
  pool_.NoteConnected(*probe.communicator);
  return probe.communicator;
}

absl::StatusOr<bool> NcclSender::Offer(v1::LinkOffer offer, CommunicatorPool::Transfer transfer) {
  const std::shared_ptr<PeerCommunicator> communicator = transfer.communicator;
  const std::string invitation = offer.invitation();
  offer.set_link_id(communicator->id);
  offer.set_sequence(communicator->sequence);
  offer.set_timeout_ms(static_cast<int32_t>(ToMillis(timeout_)));
  v1::PrefillResponse message;
  *message.mutable_link_offer() = std::move(offer);
  // If the call breaks here, nothing is posted on this side. A receiver that has posted keeps its
  // lock until it gives up and drops the communicator, so no later buffer can meet that receive.
  KVRELAY_RETURN_IF_ERROR(transport_.Send(message, Clock::now() + stall_timeout_));
  KVRELAY_ASSIGN_OR_RETURN(const v1::LinkAnswer answer, ReceiveAnswer(stall_timeout_));
  if (answer.kind() != v1::LinkAnswer::KIND_READY) {
    if (answer.kind() == v1::LinkAnswer::KIND_REFUSED) pool_.PassOver(peer_, ProblemOf(answer));
    if (answer.kind() != v1::LinkAnswer::KIND_BUSY) pool_.Remove(communicator);
    return false;
  }

  if (!invitation.empty()) pool_.UseUpInvitation();
  const absl::Status moved =
      pool_.Move(transfer, invitation, /*sends=*/true, Clock::now() + timeout_);
  if (!moved.ok()) pool_.Fail(communicator, moved);
  transfer = {};
  KVRELAY_ASSIGN_OR_RETURN(const v1::LinkAnswer outcome, ReceiveAnswer(timeout_ + stall_timeout_));
  const bool has_arrived = outcome.kind() == v1::LinkAnswer::KIND_ARRIVED;
  if (moved.ok() && !has_arrived) pool_.Fail(communicator, absl::DataLossError(ProblemOf(outcome)));
  return has_arrived;
}

absl::StatusOr<v1::LinkAnswer> NcclSender::ReceiveAnswer(Duration wait) {
  v1::PrefillRequest request;
  KVRELAY_RETURN_IF_ERROR(transport_.Receive(request, Clock::now() + wait));
  if (!request.has_link_answer()) return InvalidArgument("an offer needs a `link_answer`");
  return request.link_answer();
}

}  // namespace

std::unique_ptr<ChunkSender> CreateNcclSender(CommunicatorPool& pool, std::string peer,
                                              SendingTransport& transport,
                                              const ChunkSenderOptions& options, Duration timeout) {
  return std::make_unique<NcclSender>(pool, std::move(peer), transport, options, timeout);
}

}  // namespace kvrelay
