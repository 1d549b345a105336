#include "decode_service/migration/creation.h"

#include <algorithm>
#include <chrono>
#include <map>
#include <set>
#include <string>
#include <utility>

#include "common/base/pause.h"
#include "common/base/refusals.h"

namespace kvrelay {
namespace {

constexpr std::chrono::milliseconds kRivalPause(10);
// A session without a name is made whether or not every peer answers, so it waits for none long.
constexpr std::chrono::seconds kUnnamedTimeout(1);

}  // namespace

// What this worker and its peers have, or are about to make, under a creation's names and key.
struct SessionCreator::Conflicts {
  std::set<std::string> rivals;     // The boot ids of the peers that have a reservation.
  std::map<int, std::string> made;  // The ids of the sessions that an earlier try has made.
  absl::Status name_taken;
  absl::Status unanswered;  // Set if a name may be on a peer that did not answer.

  bool has_any() const { return !rivals.empty() || !made.empty() || !name_taken.ok(); }
};

SessionCreator::Conflicts SessionCreator::FindConflictsOnce(const Creation& creation,
                                                            const std::stop_token& cancel) const {
  using Listing = v1::ListOwnSessionsResponse;
  // The empty name stands for a request that asks only about the creation key.
  std::set<std::string> names(creation.names.begin(), creation.names.end());
  if (names.size() > 1 || creation.key.empty()) names.erase("");
  Conflicts conflicts;
  v1::ListOwnSessionsRequest request;
  request.set_tenant(creation.tenant);
  request.set_creation_key(creation.key);
  for (const std::string& name : names) {
    request.set_name(name);
    const Duration timeout = name.empty() ? kUnnamedTimeout : stall_timeout_ / 2;
    std::vector<PeerReply<Listing>> replies =
        peers_.AskAll<Listing>({"ListOwnSessions", timeout, cancel}, request);
    replies.push_back({.response = lister_.ListOwn(request)});
    std::vector<std::string> problems = peers_.FindMissing();
    for (const PeerReply<Listing>& reply : replies) {
      const Listing& response = reply.response;
      if (!reply.status.ok()) problems.push_back(reply.Problem());
      if (response.reserved() && response.boot_id() != lister_.boot_id())
        conflicts.rivals.insert(response.boot_id());
      for (const auto& made : response.made()) conflicts.made[made.first] = made.second;
      if (name.empty()) continue;
      // An unreadable session's problem is the answer only if no readable one has the name.
      for (const v1::Session& session : response.listing().sessions()) {
        if (session.problem().empty()) {
          conflicts.name_taken = NameTaken(name);
        } else {
          conflicts.name_taken.Update(absl::AlreadyExistsError(session.problem()));
        }
      }
    }
    if (!name.empty() && !problems.empty())
      conflicts.unanswered = OwnerUnreachable(Cat("\"", name, "\""), problems);
    if (conflicts.has_any() || !conflicts.unanswered.ok()) break;
    request.clear_creation_key();
  }
  return conflicts;
}

SessionCreator::Conflicts SessionCreator::FindConflicts(const Creation& creation,
                                                        const std::stop_token& cancel) const {
  Conflicts conflicts = FindConflictsOnce(creation, cancel);
  if (conflicts.has_any() || !peers_.are_configured() ||
      std::ranges::all_of(creation.names, &std::string::empty))
    return conflicts;
  // The first round can miss a peer that has just joined, and a session that moved meanwhile.
  peers_.Refresh();
  return FindConflictsOnce(creation, cancel);
}

absl::StatusOr<std::vector<SessionPtr>> SessionCreator::Resolve(
    const Creation& creation, const Conflicts& conflicts, const std::stop_token& cancel) const {
  if (cancel.stop_requested()) return CallerCancelled();
  std::vector<SessionPtr> made;
  if (conflicts.made.empty()) {
    KVRELAY_RETURN_IF_ERROR(conflicts.name_taken);
    KVRELAY_RETURN_IF_ERROR(conflicts.unanswered);
    return made;
  }
  if (conflicts.made.size() != creation.names.size()) {
    return Error(absl::StatusCode::kAlreadyExists, "an earlier try of this call has left ",
                 conflicts.made.size(), " of its ", creation.names.size(),
                 " sessions; delete them, and call again");
  }
  for (const auto& [index, id] : conflicts.made) {
    KVRELAY_ASSIGN_OR_RETURN(made.emplace_back(), table_.Find({id, creation.tenant}, cancel));
  }
  return made;
}

absl::StatusOr<std::vector<SessionPtr>> SessionCreator::Create(
    const Creation& creation, SessionDirectory::Make make, const std::stop_token& cancel) const {
  const TimePoint deadline = Clock::now() + stall_timeout_;
  Reservations::Hold hold;
  do {
    if (!hold) hold = reservations_.Reserve(creation, deadline, cancel);
    if (!hold) break;
    const Conflicts conflicts = FindConflicts(creation, cancel);
    if (conflicts.rivals.empty()) {
      absl::StatusOr<std::vector<SessionPtr>> earlier = Resolve(creation, conflicts, cancel);
      return earlier.ok() && earlier->empty() ? make() : std::move(earlier);
    }
    const bool backs_off = *conflicts.rivals.begin() < lister_.boot_id();
    if (backs_off) hold.reset();
    // The worker that backs off waits for longer, so that its rival finds the names free.
    Pause(backs_off ? 5 * kRivalPause : kRivalPause, cancel);
  } while (Clock::now() < deadline && !cancel.stop_requested());
  if (cancel.stop_requested()) return CallerCancelled();
  return Error(absl::StatusCode::kAborted, "another call has been making the same session for ",
               ToSeconds(stall_timeout_), " s; try again");
}

}  // namespace kvrelay
