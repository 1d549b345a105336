#include "common/transfer/link_receiver.h"

#include <algorithm>

#include "common/base/status.h"
#include "common/text/utf8.h"

namespace kvrelay {

absl::Status LinkReceiver::Take(const v1::LinkOffer& offer, DType dtype, ChunkSink& sink,
                                int64_t& size_bytes) {
  KVRELAY_ASSIGN_OR_RETURN(const std::vector<KvSlots> chunks, sink.Place(offer.chunks()));
  int64_t payload_bytes = 0, room = 0;
  for (const KvSlots& chunk : chunks) {
    const int64_t own = chunk.count * sink.store().geometry().SlotBytes(dtype);
    payload_bytes += own;
    room += StagingBuffer::RoomFor(own);
  }
  const bool is_probe = offer.sequence() == 0;
  if (room > StagingBuffer::kCapacityBytes || is_probe != chunks.empty() ||
      is_probe == offer.invitation().empty()) {
    return absl::DataLossError("it offered a parcel that cannot be");
  }

  LinkHub::Transfer transfer{.parcel = hub_.TakeStagingBuffer()};
  if (!transfer.parcel || !(transfer.turn = hub_.TakeTurn()))
    return Answer(v1::LinkAnswer::KIND_BUSY);
  const auto found =
      is_probe ? hub_.Add(peer_, offer.link_id()) : hub_.table().Find(peer_, Clock::now());
  if (!found.ok()) return Answer(v1::LinkAnswer::KIND_REFUSED, found.status());
  const std::shared_ptr<Link>& link = transfer.link = *found;
  if (!link || link->id != offer.link_id() || link->sequence != offer.sequence()) {
    return Answer(v1::LinkAnswer::KIND_UNKNOWN_LINK);
  }
  StagingBuffer& parcel = *transfer.parcel;
  is_probe ? parcel.PlanProbe() : parcel.Plan(sink.store(), chunks, dtype);
  if (absl::Status status = Answer(v1::LinkAnswer::KIND_READY); !status.ok()) {
    hub_.Remove(link);  // the sender may have heard it
    return status;
  }

  const Duration timeout =
      std::min<Duration>(std::chrono::milliseconds(offer.timeout_ms()), stall_timeout_);
  absl::Status status =
      hub_.Move(transfer, offer.invitation(), /*sends=*/false, Clock::now() + timeout);
  if (status.ok() && parcel.Checksum() != offer.checksum())
    status = absl::DataLossError("a parcel has the wrong checksum");
  if (!status.ok()) {
    hub_.Fail(link, status);
    return Answer(v1::LinkAnswer::KIND_FAILED, status);
  }
  transfer.turn.reset();
  if (is_probe) hub_.NoteConnected(*link);
  parcel.Scatter();
  sink.NoteWritten(chunks);
  size_bytes += payload_bytes;
  hub_.totals().size_bytes += payload_bytes;
  return Answer(v1::LinkAnswer::KIND_ARRIVED);
}

absl::Status LinkReceiver::Answer(v1::LinkAnswer::Kind kind, const absl::Status& problem) {
  v1::PrefillRequest request;
  request.mutable_link_answer()->set_kind(kind);
  request.mutable_link_answer()->set_problem(ToValidUtf8(MessageOf(problem)));
  return transport_.Send(request, Clock::now() + stall_timeout_);
}

}  // namespace kvrelay
