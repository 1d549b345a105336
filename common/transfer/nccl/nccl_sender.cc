#include "common/transfer/link_sender.h"

#include <absl/strings/escaping.h>

#include "common/base/random.h"
#include "common/base/status.h"

namespace kvrelay {
namespace {

constexpr size_t kMaxProblemBytes = 256;

std::string ProblemOf(const v1::LinkAnswer& answer) {
  return Cat("there, ", absl::CEscape(answer.problem().substr(0, kMaxProblemBytes)));
}

}  // namespace

absl::StatusOr<bool> LinkSender::Send(KvStore& store, std::span<const KvSlots> chunks,
                                      DType dtype) {
  KVRELAY_ASSIGN_OR_RETURN(const std::shared_ptr<Link> link, Connect());
  std::shared_ptr<StagingBuffer> parcel = link ? hub_.TakeStagingBuffer() : nullptr;
  if (!parcel) return false;
  parcel->Plan(store, chunks, dtype);
  parcel->Gather();
  v1::LinkOffer offer;
  offer.set_checksum(parcel->Checksum());
  for (const KvSlots& slots : chunks) {
    v1::KvChunk& header = *offer.add_chunks();
    header.set_layer(slots.layer);
    header.set_num_heads(store.geometry().num_heads);
    header.set_first_position(slots.first);
    header.set_num_tokens(slots.count);
  }
  LinkHub::Turn turn = hub_.TakeTurn();
  if (!turn || hub_.table().Find(peer_, Clock::now()) != link) return false;
  KVRELAY_ASSIGN_OR_RETURN(const bool has_arrived,
                           Offer(std::move(offer), {std::move(turn), std::move(parcel), link}));
  if (has_arrived) hub_.table().NoteSuccess(peer_);
  return has_arrived;
}

absl::StatusOr<std::shared_ptr<Link>> LinkSender::Connect() {
  LinkTable& table = hub_.table();
  if (auto link = table.Find(peer_, Clock::now()); link || !table.MayTry(peer_, Clock::now()))
    return link;
  // The turn is kept until the probe's outcome is known, so that nobody uses the link before.
  LinkHub::Transfer probe{.parcel = hub_.TakeStagingBuffer()};
  if (!probe.parcel || !(probe.turn = hub_.TakeTurn())) return nullptr;
  if (auto link = table.Find(peer_, Clock::now()); link || !table.MayTry(peer_, Clock::now()))
    return link;

  const absl::StatusOr<std::string> invitation = hub_.Invitation(Clock::now() + timeout_);
  const auto link = invitation.ok() ? hub_.Add(peer_, RandomBits()) : invitation.status();
  if (!link.ok()) {
    hub_.PassOver(peer_, MessageOf(link.status()));
    return nullptr;
  }
  probe.link = *link;
  probe.parcel->PlanProbe();
  probe.parcel->Gather();
  v1::LinkOffer offer;
  offer.set_invitation(*invitation);
  offer.set_checksum(probe.parcel->Checksum());
  const absl::StatusOr<bool> has_arrived = Offer(std::move(offer), probe);
  if (!has_arrived.value_or(false)) hub_.Remove(probe.link);
  if (!has_arrived.ok()) hub_.UseUpInvitation();  // the peer may have dialled
  KVRELAY_RETURN_IF_ERROR(has_arrived.status());
  if (!*has_arrived) return nullptr;
  hub_.NoteConnected(*probe.link);
  return probe.link;
}

absl::StatusOr<bool> LinkSender::Offer(v1::LinkOffer offer, LinkHub::Transfer transfer) {
  const std::shared_ptr<Link> link = transfer.link;
  const std::string invitation = offer.invitation();
  offer.set_link_id(link->id);
  offer.set_sequence(link->sequence);
  offer.set_timeout_ms(static_cast<int32_t>(ToMillis(timeout_)));
  v1::PrefillResponse message;
  *message.mutable_link_offer() = std::move(offer);
  // If the call breaks here, nothing is posted on this side. A receiver that has posted keeps its
  // turn until it gives up and drops the link, so no later parcel can meet that receive.
  KVRELAY_RETURN_IF_ERROR(transport_.Send(message, Clock::now() + stall_timeout_));
  KVRELAY_ASSIGN_OR_RETURN(const v1::LinkAnswer answer, ReceiveAnswer(stall_timeout_));
  if (answer.kind() != v1::LinkAnswer::KIND_READY) {
    if (answer.kind() == v1::LinkAnswer::KIND_REFUSED) hub_.PassOver(peer_, ProblemOf(answer));
    if (answer.kind() != v1::LinkAnswer::KIND_BUSY) hub_.Remove(link);
    return false;
  }

  if (!invitation.empty()) hub_.UseUpInvitation();
  const absl::Status moved =
      hub_.Move(transfer, invitation, /*sends=*/true, Clock::now() + timeout_);
  if (!moved.ok()) hub_.Fail(link, moved);
  transfer = {};
  KVRELAY_ASSIGN_OR_RETURN(const v1::LinkAnswer outcome, ReceiveAnswer(timeout_ + stall_timeout_));
  const bool has_arrived = outcome.kind() == v1::LinkAnswer::KIND_ARRIVED;
  if (moved.ok() && !has_arrived) hub_.Fail(link, absl::DataLossError(ProblemOf(outcome)));
  return has_arrived;
}

absl::StatusOr<v1::LinkAnswer> LinkSender::ReceiveAnswer(Duration wait) {
  v1::PrefillRequest request;
  KVRELAY_RETURN_IF_ERROR(transport_.Receive(request, Clock::now() + wait));
  if (!request.has_link_answer()) return InvalidArgument("an offer needs a `link_answer`");
  return request.link_answer();
}

}  // namespace kvrelay
