// The part of SessionTable that keeps stored responses.
#include <memory>
#include <utility>

#include "common/base/log.h"
#include "common/base/status.h"
#include "decode_service/sessions/session_table.h"

namespace kvrelay {

absl::Status SessionTable::PutResponse(Session response, const std::stop_token& cancel) {
  response.ttl_seconds = options_.responses.ttl_seconds;
  response.created_unix_ms = response.changed_unix_ms = NowUnixMillis();
  {
    KVRELAY_ASSIGN_OR_RETURN(Claim claim, AcquireLocal(response.key(), cancel));
    Ownership owned = claim.session().ownership;
    owned.state = OwnershipState::kOwned;
    KVRELAY_RETURN_IF_ERROR(claim.Store(owned, std::move(response), Arrival::kOnRequest));
  }
  TrimResponses();
  return absl::OkStatus();
}

ResponseIndex::Totals SessionTable::response_totals() const {
  const std::lock_guard lock(mutex_);
  return responses_.totals();
}

void SessionTable::TrimResponses() {
  const auto is_unclaimed = [this](const SessionKey& key) { return !entries_.at(key).is_claimed; };
  std::unique_lock lock(mutex_);
  while (const std::optional<SessionKey> key = responses_.ChooseToRemove(is_unclaimed)) {
    // It stops counting now, so that another thread does not remove a second one in its place.
    responses_.Remove(*entries_.at(*key).session);
    const absl::Status status = Expire(lock, *key).status();
    if (!status.ok()) LogWarning("cannot remove response ", key->id, ": ", status.message());
    lock.lock();
  }
  // No record changes here, as none holds KV that its tokens can rebuild.
  while (const std::optional<SessionKey> key = responses_.ChooseToReleaseKv(is_unclaimed)) {
    Session released = *entries_.at(*key).session;
    released.snapshot = std::make_shared<Snapshot>(
        Snapshot{released.snapshot->tokens, released.snapshot->provenance});
    Put(std::make_shared<Session>(std::move(released)), /*is_stored=*/true);
  }
}

}  // namespace kvrelay
