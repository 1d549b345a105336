#include "decode_service/migration/bulk_takeover.h"

#include <xxhash.h>

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "common/base/refusals.h"
#include "common/engine/validate.h"
#include "common/net/grpc_setup.h"
#include "common/transfer/protocol.h"
#include "decode_service/migration/session_messages.h"
#include "decode_service/migration/takeover.h"
#include "decode_service/sessions/session_record.h"

namespace kvrelay {
namespace {

constexpr size_t kMaxRequestBytes = kMaxMessageBytes / 2;

uint64_t ChecksumOf(const v1::SessionWithoutKv& session) {
  return XXH3_64bits_withSeed(session.tokens().data(), session.tokens().size() * sizeof(Token),
                              XXH3_64bits(session.fields().data(), session.fields().size()));
}

v1::SessionWithoutKv Encode(const Session& session) {
  v1::SessionWithoutKv proto;
  proto.set_fields(EncodeFields(session, /*kv_file=*/""));
  proto.mutable_tokens()->Add(session.snapshot->tokens.begin(), session.snapshot->tokens.end());
  proto.set_checksum(ChecksumOf(proto));
  return proto;
}

absl::StatusOr<Session> Decode(const v1::SessionWithoutKv& proto, const KvGeometry& geometry) {
  const absl::Status damaged = absl::DataLossError("a session's record came damaged");
  if (ChecksumOf(proto) != proto.checksum()) return damaged;
  KVRELAY_ASSIGN_OR_RETURN(
      SessionRecord record,
      DecodeRecord(proto.fields(), {proto.tokens().begin(), proto.tokens().end()}, "", geometry));
  record.session.snapshot = std::make_shared<Snapshot>(std::move(record.snapshot));
  if (!IsSessionId(record.session.id) || !CanMoveWithoutKv(record.session)) return damaged;
  return std::move(record.session);
}

// Gives the event to the claim. Returns whether the machine took it and any write succeeded.
bool TryAdvance(SessionTable::Claim& claim, const ownership::Event& event) {
  return Advance(claim, event, absl::AbortedError("")).ok();
}

}  // namespace

bool CanMoveWithoutKv(const Session& session) {
  return session.snapshot->can_be_rebuilt() && !session.snapshot->provenance.sinks;
}

absl::StatusOr<FencedBatch> StoreAndFence(Sessions& sessions, std::span<const SessionKey> keys,
                                          Peers& peers, const std::string& taker,
                                          Duration stall_timeout, const std::stop_token& stop) {
  const std::string token = NewFencingToken();
  v1::StoreSessionsRequest store;
  store.set_ticket(token);
  *store.mutable_fingerprint() = ToProto(sessions.engine().model_info().fingerprint);
  // The claims last until the fences are stored, which shows the taker that its copies are needed.
  std::map<SessionKey, SessionTable::Claim> claims;
  size_t size_bytes = 0;
  for (const SessionKey& key : keys) {
    std::optional<SessionTable::Claim> claim = sessions.table().TryAcquireLocal(key);
    if (!claim || !CanMoveWithoutKv(claim->session()) ||
        !TryAdvance(*claim, ownership::Give{token}))
      continue;
    v1::SessionWithoutKv record = Encode(claim->session());
    if (size_bytes + record.ByteSizeLong() > kMaxRequestBytes) continue;
    size_bytes += record.ByteSizeLong();
    *store.add_sessions() = std::move(record);
    claims.emplace(key, *std::move(claim));
  }
  FencedBatch batch{.taker = taker};
  if (claims.empty()) return batch;
  const auto reply =
      peers.AskOne<v1::StoreSessionsResponse>(taker, {"StoreSessions", stall_timeout, stop}, store);
  if (!reply.status.ok()) return Error(reply.status.code(), reply.Problem());

  batch.request.set_ticket(token);
  for (const v1::SessionKey& key : reply.response.stored()) {
    if (stop.stop_requested()) break;
    const auto claim = claims.find(FromProto(key));
    if (claim != claims.end() && TryAdvance(claim->second, ownership::Stored{token}))
      *batch.request.add_keys() = key;
  }
  return batch;
}

absl::Status ActivateOnTaker(SessionTable& table, const FencedBatch& batch, Peers& peers,
                             TimePoint deadline) {
  if (CountStillFenced(table, batch) == 0) return absl::OkStatus();
  // Nothing cancels this call: without it, the sessions are stranded once this worker has gone.
  const auto reply = peers.AskOne<v1::ActivateSessionsResponse>(
      batch.taker, {"ActivateSessions", deadline - Clock::now(), std::stop_token()}, batch.request);
  if (!reply.status.ok()) return Error(reply.status.code(), reply.Problem());
  for (const v1::SessionKey& key : reply.response.active()) {
    if (Clock::now() > deadline) break;
    if (std::optional<SessionTable::Claim> claim = table.TryAcquireLocal(FromProto(key)))
      TryAdvance(*claim, ownership::Activated{batch.request.ticket()});
  }
  return absl::OkStatus();
}

int CountStillFenced(const SessionTable& table, const FencedBatch& batch) {
  return std::ranges::count_if(batch.request.keys(), [&](const v1::SessionKey& key) {
    const std::optional<SessionTable::Entry> entry = table.Inspect(FromProto(key));
    // A fence that has been dropped lingers as a tombstone, which is not stored.
    return entry && entry->is_stored && entry->session->state() == OwnershipState::kFenced &&
           entry->session->ownership.fencing_token == batch.request.ticket();
  });
}

absl::Status StoreSessions(Sessions& sessions, const v1::StoreSessionsRequest& request,
                           v1::StoreSessionsResponse& response, Duration stall_timeout,
                           const std::stop_token& cancel) {
  // On a slow disk this stores fewer sessions, rather than let the call time out and move none.
  const TimePoint end = Clock::now() + stall_timeout / 4;
  const Engine& engine = sessions.engine();
  if (request.ticket().empty()) return InvalidArgument("a takeover needs a ticket");
  KVRELAY_RETURN_IF_ERROR(CheckFingerprints(
      FromProto(request.fingerprint()), engine.model_info().fingerprint, "the owner", "the taker"));
  for (const v1::SessionWithoutKv& record : request.sessions()) {
    if (cancel.stop_requested()) return CallerCancelled();
    if (Clock::now() > end) break;
    KVRELAY_ASSIGN_OR_RETURN(Session session, Decode(record, engine.geometry()));
    // The owner offers a session that is left out again by itself, and then hears the reason.
    if (!ValidateLength(session.snapshot->size(), engine.limits()).ok()) continue;
    // Waiting could deadlock, as the call that has the claim may be waiting for the owner's claim.
    std::optional<SessionTable::Claim> claim = sessions.table().TryAcquireLocal(session.key());
    if (!claim) continue;
    const ownership::Received received{request.ticket(), session.ownership.epoch};
    KVRELAY_ASSIGN_OR_RETURN(const ownership::Transition transition,
                             claim->Handle(received, std::move(session)));
    if (transition.send == ownership::Send::kStored)
      *response.add_stored() = ToProto(claim->session().key());
  }
  return absl::OkStatus();
}

void ActivateSessions(SessionTable& table, const v1::ActivateSessionsRequest& request,
                      v1::ActivateSessionsResponse& response) {
  for (const v1::SessionKey& key : request.keys()) {
    std::optional<SessionTable::Claim> claim = table.TryAcquireLocal(FromProto(key));
    if (claim && TryAdvance(*claim, ownership::Fenced{request.ticket()}))
      *response.add_active() = key;
  }
}

}  // namespace kvrelay
