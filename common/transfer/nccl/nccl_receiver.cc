#include <algorithm>
#include <utility>
#include <vector>

#include "common/base/refusals.h"
#include "common/base/status.h"
#include "common/base/utf8.h"
#include "common/transfer/nccl/nccl_chunks.h"

namespace kvrelay {
namespace {

class NcclReceiver final : public ChunkReceiver {
 public:
  NcclReceiver(CommunicatorPool& pool, const v1::LinkEnd& peer, ReceivingTransport& transport,
               CancelOnStop& cancel, DType wire_dtype, Duration stall_timeout)
      : pool_(pool),
        peer_(peer.worker_id()),
        lanes_(pool.LanesTo(peer)),
        transport_(transport),
        cancel_(cancel),
        dtype_(wire_dtype),
        stall_timeout_(stall_timeout),
        fallback_(CreateStreamReceiver(transport, wire_dtype)) {}

  bool Accepts(const v1::PrefillResponse& message) const override {
    return message.has_link_offer() || fallback_->Accepts(message);
  }

  absl::Status Take(const v1::PrefillResponse& message, ChunkSink& sink,
                    int64_t& size_bytes) override {
    if (!message.has_link_offer()) return fallback_->Take(message, sink, size_bytes);
    // A posted transfer can be cancelled only by aborting the communicator, so a stop has to wait.
    if (!cancel_.Suspend()) return CallerCancelled();
    absl::Status status = TakeOffer(message.link_offer(), sink, size_bytes);
    cancel_.Resume();
    return status;
  }

 private:
  absl::Status TakeOffer(const v1::LinkOffer& offer, ChunkSink& sink, int64_t& size_bytes);
  absl::Status Answer(v1::LinkAnswer::Kind kind, const absl::Status& problem = {});

  CommunicatorPool& pool_;
  const std::string peer_;
  const Lanes lanes_;
  ReceivingTransport& transport_;
  CancelOnStop& cancel_;
  const DType dtype_;
  const Duration stall_timeout_;
  const std::unique_ptr<ChunkReceiver> fallback_;
};

absl::Status NcclReceiver::TakeOffer(const v1::LinkOffer& offer, ChunkSink& sink,
                                     int64_t& size_bytes) {
  KVRELAY_ASSIGN_OR_RETURN(const std::vector<KvSlots> chunks, sink.Place(offer.chunks()));
  const bool is_probe = offer.sequence() == 0;
  if (!lanes_.CanCarry(sink.store().geometry(), chunks, dtype_) || is_probe != chunks.empty() ||
      is_probe == offer.invitation().empty()) {
    return absl::DataLossError("it made an invalid offer of an NCCL transfer");
  }

  // The sender learns of a failed probe only now.
  if (is_probe && !pool_.table().MayTry(peer_, Clock::now())) {
    return Answer(v1::LinkAnswer::KIND_REFUSED, absl::UnavailableError("its last link has failed"));
  }
  CommunicatorPool::Transfer transfer{.buffer = pool_.TakeStagingBuffer()};
  if (!transfer.buffer || !(transfer.lock = pool_.TryLock()))
    return Answer(v1::LinkAnswer::KIND_BUSY);
  const auto found = is_probe ? pool_.Add(peer_, offer.link_id(), lanes_)
                              : pool_.table().Find(peer_, Clock::now());
  if (!found.ok()) return Answer(v1::LinkAnswer::KIND_REFUSED, found.status());
  const std::shared_ptr<PeerCommunicator>& communicator = transfer.communicator = *found;
  if (!communicator || communicator->id != offer.link_id() || communicator->lanes != lanes_ ||
      communicator->sequence != offer.sequence()) {
    return Answer(v1::LinkAnswer::KIND_UNKNOWN_LINK);
  }
  LaneBuffers& buffer = *transfer.buffer;
  is_probe ? buffer.PlanProbe(lanes_) : buffer.Plan(sink.store(), chunks, dtype_, lanes_);
  if (absl::Status status = Answer(v1::LinkAnswer::KIND_READY); !status.ok()) {
    pool_.Remove(communicator);  // the sender may have heard it
    return status;
  }

  if (is_probe) {
    pool_.StartConnecting(std::move(transfer), offer.invitation(), offer.checksum());
    return absl::OkStatus();
  }
  const Duration timeout =
      std::min<Duration>(std::chrono::milliseconds(offer.timeout_ms()), stall_timeout_);
  absl::Status status = pool_.Move(transfer, Clock::now() + timeout);
  if (status.ok() && buffer.Checksum() != offer.checksum())
    status = absl::DataLossError("a transfer has the wrong checksum");
  if (!status.ok()) {
    pool_.Fail(communicator, status);
    return Answer(v1::LinkAnswer::KIND_FAILED, status);
  }
  transfer.lock.reset();
  pool_.table().NoteSuccess(peer_);
  buffer.Scatter();
  sink.NoteWritten(chunks);
  const int64_t payload_bytes = PayloadBytes(sink.store(), chunks, dtype_);
  size_bytes += payload_bytes;
  pool_.totals().size_bytes += payload_bytes;
  return Answer(v1::LinkAnswer::KIND_ARRIVED);
}

absl::Status NcclReceiver::Answer(v1::LinkAnswer::Kind kind, const absl::Status& problem) {
  v1::PrefillRequest request;
  request.mutable_link_answer()->set_kind(kind);
  request.mutable_link_answer()->set_problem(ToValidUtf8(MessageOf(problem)));
  return transport_.Send(request, Clock::now() + stall_timeout_);
}

}  // namespace

std::unique_ptr<ChunkReceiver> CreateNcclReceiver(CommunicatorPool& pool, const v1::LinkEnd& peer,
                                                  ReceivingTransport& transport,
                                                  CancelOnStop& cancel, DType wire_dtype,
                                                  Duration stall_timeout) {
  return std::make_unique<NcclReceiver>(pool, peer, transport, cancel, wire_dtype, stall_timeout);
}

}  // namespace kvrelay
