#include "decode_service/migration/listing.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "common/base/random.h"
#include "common/base/refusals.h"
#include "decode_service/migration/session_messages.h"
#include "decode_service/sessions/state_dir.h"

namespace kvrelay {
namespace {

using OwnListing = v1::ListOwnSessionsResponse;

bool IsReadable(const v1::Session& session) { return session.problem().empty(); }

bool HasReadable(const v1::ListSessionsResponse& listing) {
  return std::ranges::any_of(listing.sessions(), IsReadable);
}

void AddMemoryTotals(const v1::SessionTotals& more, v1::SessionTotals& sum) {
  sum.set_pages(sum.pages() + more.pages());
  sum.set_shared_pages(sum.shared_pages() + more.shared_pages());
  sum.set_pool_bytes(sum.pool_bytes() + more.pool_bytes());
  sum.set_spilled_bytes(sum.spilled_bytes() + more.spilled_bytes());
}

// Adds the workers' sessions to `merged`, oldest first. Each worker and each session counts once.
void MergeListings(const std::vector<PeerReply<OwnListing>>& replies,
                   v1::ListSessionsResponse& merged) {
  v1::SessionTotals& totals = *merged.mutable_totals();
  std::set<std::string> boot_ids;
  std::map<std::string, v1::Session> latest;  // A session that is moving is on two workers.
  for (const PeerReply<OwnListing>& reply : replies) {
    if (!reply.status.ok() && !absl::IsCancelled(reply.status))
      merged.add_unreachable_workers(reply.Problem());
    if (!boot_ids.insert(reply.response.boot_id()).second) continue;
    AddMemoryTotals(reply.response.listing().totals(), totals);
    for (const v1::Session& session : reply.response.listing().sessions()) {
      if (v1::Session& kept = latest[session.id()]; session.epoch() >= kept.epoch()) kept = session;
    }
  }
  for (auto& [id, session] : latest) {
    totals.set_tokens(totals.tokens() + session.tokens());
    *merged.add_sessions() = std::move(session);
  }
  totals.set_sessions(merged.sessions_size());
  std::stable_sort(merged.mutable_sessions()->pointer_begin(),
                   merged.mutable_sessions()->pointer_end(),
                   [](const v1::Session* a, const v1::Session* b) {
                     return a->created_unix_ms() < b->created_unix_ms();
                   });
}

}  // namespace

SessionLister::SessionLister(Sessions& sessions, Peers& peers, const Reservations& reservations,
                             Duration stall_timeout)
    : sessions_(sessions),
      peers_(peers),
      reservations_(reservations),
      stall_timeout_(stall_timeout),
      boot_id_(RandomId()) {}

OwnListing SessionLister::ListOwn(const v1::ListOwnSessionsRequest& request) const {
  const SessionTable& table = sessions_.table();
  const Tenant tenant = request.tenant();
  OwnListing response;
  response.set_boot_id(boot_id_);
  // A reservation ends only once its session is in the table, so this order cannot miss both.
  response.set_reserved(reservations_.Has(tenant, request.name(), request.creation_key()));
  if (!request.name().empty() || request.creation_key().empty())
    *response.mutable_listing() = Describe(sessions_, table.List(tenant, request.name()));
  for (const auto& [index, id] : table.ListMade(tenant, request.creation_key()))
    (*response.mutable_made())[index] = id;
  return response;
}

v1::ListSessionsResponse SessionLister::ListOnce(Tenant tenant, const std::string& name,
                                                 const std::stop_token& cancel) const {
  v1::ListOwnSessionsRequest request;
  request.set_tenant(tenant);
  request.set_name(name);
  std::vector<PeerReply<OwnListing>> replies = {{.response = ListOwn(request)}};
  const auto has_readable = [](const OwnListing& own) { return HasReadable(own.listing()); };
  if (name.empty() || !has_readable(replies[0].response)) {
    std::ranges::move(peers_.AskAll<OwnListing>({"ListOwnSessions", stall_timeout_ / 2, cancel},
                                                request, name.empty() ? nullptr : +has_readable),
                      std::back_inserter(replies));
  }

  v1::ListSessionsResponse merged;
  for (const std::string& problem : peers_.FindMissing()) merged.add_unreachable_workers(problem);
  MergeListings(replies, merged);
  // An unreadable session may share its name with a readable one, and clients take the first.
  if (!name.empty()) {
    std::stable_partition(merged.mutable_sessions()->pointer_begin(),
                          merged.mutable_sessions()->pointer_end(),
                          [](const v1::Session* session) { return IsReadable(*session); });
  }
  return merged;
}

absl::StatusOr<v1::ListSessionsResponse> SessionLister::List(Tenant tenant, const std::string& name,
                                                             const std::stop_token& cancel) const {
  v1::ListSessionsResponse listing = ListOnce(tenant, name, cancel);
  if (name.empty() || HasReadable(listing)) return listing;
  if (!peers_.are_configured()) {
    if (const StateDir* dir = sessions_.dir(); dir && listing.sessions().empty())
      KVRELAY_RETURN_IF_ERROR(dir->folder().CheckNotLeftBehind({.tenant = tenant}, name));
    return listing;
  }
  // The caller may be about to make a new session of that name, or to delete an unreadable one in
  // place of the one it means, so a miss must be certain. The first round can miss a peer that has
  // just joined, and a session that moved while it was asked for.
  peers_.Refresh();
  listing = ListOnce(tenant, name, cancel);
  if (cancel.stop_requested()) return CallerCancelled();
  if (HasReadable(listing) || listing.unreachable_workers().empty()) return listing;
  return OwnerUnreachable(Cat("\"", name, "\""), {listing.unreachable_workers().begin(),
                                                  listing.unreachable_workers().end()});
}

}  // namespace kvrelay
