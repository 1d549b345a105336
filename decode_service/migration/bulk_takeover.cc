#include "decode_service/migration/bulk_takeover.h"

#include <xxhash.h>

#include <map>
#include <optional>
#include <utility>

#include "common/base/random.h"
#include "common/base/refusals.h"
#include "common/engine/validate.h"
#include "common/net/grpc_setup.h"
#include "common/transfer/protocol.h"
#include "decode_service/migration/ask_peers.h"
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

bool IsFenceOf(const Handover& handover, const Session& session) {
  return session.standing == Standing::kFenced && session.ticket == handover.request.ticket();
}

}  // namespace

bool CanMoveWithoutKv(const Session& session) {
  return session.snapshot->can_be_rebuilt() && !session.snapshot->provenance.sinks;
}

absl::StatusOr<Handover> HandOver(Sessions& sessions, std::span<const SessionKey> keys,
                                  PeerSet& peers, const std::string& address,
                                  Duration stall_timeout, const std::stop_token& stop) {
  v1::StoreSessionsRequest store;
  store.set_ticket(RandomId() + RandomId());
  *store.mutable_fingerprint() = ToProto(sessions.engine().model_info().fingerprint);
  // The claims last to the end, which tells the taker that the takeover is still under way.
  std::map<SessionKey, Sessions::Claim> claims;
  size_t size_bytes = 0;
  for (const SessionKey& key : keys) {
    std::optional<Sessions::Claim> claim = sessions.table().TryAcquireHere(key);
    if (!claim || claim->session().standing != Standing::kOwned ||
        !CanMoveWithoutKv(claim->session()))
      continue;
    v1::SessionWithoutKv record = Encode(claim->session());
    if (size_bytes + record.ByteSizeLong() > kMaxRequestBytes) continue;
    size_bytes += record.ByteSizeLong();
    *store.add_sessions() = std::move(record);
    claims.emplace(key, *std::move(claim));
  }
  Handover handover{.taker = address};
  if (claims.empty()) return handover;
  const auto stored = Ask<v1::StoreSessionsResponse>(
      peers, {address}, {"StoreSessions", stall_timeout, stop}, store)[0];
  if (!stored.status.ok()) return Error(stored.status.code(), stored.Problem());

  handover.request.set_ticket(store.ticket());
  for (const v1::SessionKey& key : stored.response.stored()) {
    if (stop.stop_requested()) break;
    const auto claim = claims.find(FromProto(key));
    if (claim != claims.end() && claim->second.session().standing == Standing::kOwned &&
        Fence(claim->second, store.ticket()).ok())
      *handover.request.add_keys() = key;
  }
  return handover;
}

absl::Status FinishHandover(Sessions& sessions, const Handover& handover, PeerSet& peers,
                            TimePoint deadline) {
  if (CountUnfinished(sessions, handover) == 0) return absl::OkStatus();
  // Nothing cancels this call: without it, the sessions are stranded once this worker has gone.
  const auto activated = Ask<v1::ActivateSessionsResponse>(
      peers, {handover.taker}, {"ActivateSessions", deadline - Clock::now(), std::stop_token()},
      handover.request)[0];
  if (!activated.status.ok()) return Error(activated.status.code(), activated.Problem());
  for (const v1::SessionKey& key : activated.response.active()) {
    if (Clock::now() > deadline) break;
    std::optional<Sessions::Claim> claim = sessions.table().TryAcquireHere(FromProto(key));
    if (claim && IsFenceOf(handover, claim->session())) claim->Remove().IgnoreError();
  }
  return absl::OkStatus();
}

int CountUnfinished(Sessions& sessions, const Handover& handover) {
  int count = 0;
  for (const v1::SessionKey& key : handover.request.keys()) {
    const auto entry = sessions.table().Inspect(FromProto(key));
    // A fence that has been dropped lingers as a note, which is not stored.
    if (entry && entry->is_stored && IsFenceOf(handover, *entry->session)) ++count;
  }
  return count;
}

absl::Status StoreSessions(Sessions& sessions, const v1::StoreSessionsRequest& request,
                           v1::StoreSessionsResponse& response, Duration stall_timeout,
                           const std::stop_token& cancel) {
  // On a slow disk it stores fewer, rather than have the caller give all of them up.
  const TimePoint end = Clock::now() + stall_timeout / 4;
  const Engine& engine = sessions.engine();
  if (request.ticket().empty()) return InvalidArgument("a takeover needs a ticket");
  KVRELAY_RETURN_IF_ERROR(CheckFingerprints(
      FromProto(request.fingerprint()), engine.model_info().fingerprint, "the owner", "the taker"));
  for (const v1::SessionWithoutKv& record : request.sessions()) {
    if (cancel.stop_requested()) return CallerCancelled();
    if (Clock::now() > end) break;
    KVRELAY_ASSIGN_OR_RETURN(Session session, Decode(record, engine.geometry()));
    // The owner then offers it alone, and so hears why it is refused.
    if (!ValidateLength(session.snapshot->size(), engine.limits()).ok()) continue;
    // Waiting could deadlock, as the call that has the claim may be waiting for the owner's.
    std::optional<Sessions::Claim> claim = sessions.table().TryAcquireHere(session.key());
    // A request that was long delayed must not replace what a later takeover has stored.
    if (!claim || claim->session().standing == Standing::kOwned ||
        claim->session().epoch > session.epoch)
      continue;
    ++session.epoch;
    session.standing = Standing::kArriving;
    session.ticket = request.ticket();
    KVRELAY_ASSIGN_OR_RETURN(const SessionPtr arriving, claim->Replace(std::move(session)));
    *response.add_stored() = ToProto(arriving->key());
  }
  return absl::OkStatus();
}

void ActivateSessions(Sessions& sessions, const v1::ActivateSessionsRequest& request,
                      v1::ActivateSessionsResponse& response) {
  for (const v1::SessionKey& key : request.keys()) {
    std::optional<Sessions::Claim> claim = sessions.table().TryAcquireHere(FromProto(key));
    if (!claim || !claim->session().has_contents() || claim->session().ticket != request.ticket())
      continue;
    if (claim->session().standing == Standing::kOwned || Activate(*claim).ok())
      *response.add_active() = key;
  }
}

}  // namespace kvrelay
