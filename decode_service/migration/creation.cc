// The part of SessionFleet that makes sessions: one for a name, and one for all tries of a call.
//
// A worker first reserves the names and the creation key for itself, and only then asks its peers
// about them. So of two workers that do this at once, at least one sees the other's reservation or
// its finished session. If each sees the other's, the one with the higher boot id stands back.
#include <algorithm>
#include <chrono>
#include <map>
#include <set>

#include "common/base/pause.h"
#include "common/base/refusals.h"
#include "decode_service/migration/ask_peers.h"
#include "decode_service/migration/session_fleet.h"

namespace kvrelay {
namespace {

using Listing = v1::ListOwnSessionsResponse;

constexpr std::chrono::milliseconds kRivalPause(10);
// A session without a name is made whether or not every peer answers, so it waits for none long.
constexpr std::chrono::seconds kUnnamedTimeout(1);

}  // namespace

// What this worker and its peers have, or are about to make, under a creation's names and key.
struct SessionFleet::Inquiry {
  std::set<std::string> rivals;     // the boot ids of the peers that have a reservation
  std::map<int, std::string> made;  // by an earlier try of the call
  absl::Status name_taken;
  absl::Status unanswered;  // if a name may be on a peer that did not answer

  bool has_found_any() const { return !rivals.empty() || !made.empty() || !name_taken.ok(); }
};

SessionFleet::Inquiry SessionFleet::InquireOnce(const Creation& creation,
                                                const std::stop_token& cancel) {
  std::set<std::string> names(creation.names.begin(), creation.names.end());
  if (names.size() > 1 || creation.key.empty()) names.erase("");
  Inquiry inquiry;
  v1::ListOwnSessionsRequest request;
  request.set_tenant(creation.tenant);
  request.set_creation_key(creation.key);
  for (const std::string& name : names) {
    request.set_name(name);
    const Duration timeout = name.empty() ? kUnnamedTimeout : stall_timeout_ / 2;
    std::vector<Answer<Listing>> answers =
        Ask<Listing>(peers_, Addresses(), {"ListOwnSessions", timeout, cancel}, request);
    answers.push_back({.response = ListOwn(request)});
    std::vector<std::string> problems = Absentees();
    for (const Answer<Listing>& answer : answers) {
      const Listing& response = answer.response;
      if (!answer.status.ok()) problems.push_back(answer.Problem());
      if (response.reserved() && response.boot_id() != boot_id_)
        inquiry.rivals.insert(response.boot_id());
      for (const auto& made : response.made()) inquiry.made[made.first] = made.second;
      if (name.empty()) continue;
      // An unreadable session's problem is the answer only if no readable one has the name.
      for (const v1::Session& session : response.listing().sessions()) {
        if (session.problem().empty()) {
          inquiry.name_taken = NameTaken(name);
        } else {
          inquiry.name_taken.Update(absl::AlreadyExistsError(session.problem()));
        }
      }
    }
    if (!name.empty() && !problems.empty())
      inquiry.unanswered = OwnerUnreachable(Cat("\"", name, "\""), problems);
    if (inquiry.has_found_any() || !inquiry.unanswered.ok()) break;
    request.clear_creation_key();
  }
  return inquiry;
}

SessionFleet::Inquiry SessionFleet::Inquire(const Creation& creation,
                                            const std::stop_token& cancel) {
  Inquiry inquiry = InquireOnce(creation, cancel);
  if (inquiry.has_found_any() || !has_peers_ ||
      std::ranges::all_of(creation.names, &std::string::empty))
    return inquiry;
  // The first round can miss a peer that has just joined, and a session that moved meanwhile.
  peers_.Refresh();
  return InquireOnce(creation, cancel);
}

absl::StatusOr<std::vector<SessionPtr>> SessionFleet::Conclude(const Creation& creation,
                                                               const Inquiry& inquiry,
                                                               const std::stop_token& cancel) {
  if (cancel.stop_requested()) return CallerCancelled();
  std::vector<SessionPtr> made;
  if (inquiry.made.empty()) {
    KVRELAY_RETURN_IF_ERROR(inquiry.name_taken);
    KVRELAY_RETURN_IF_ERROR(inquiry.unanswered);
    return made;
  }
  if (inquiry.made.size() != creation.names.size()) {
    return Error(absl::StatusCode::kAlreadyExists, "an earlier try of this call has left ",
                 inquiry.made.size(), " of its ", creation.names.size(),
                 " sessions; delete them, and call again");
  }
  for (const auto& [index, id] : inquiry.made) {
    KVRELAY_ASSIGN_OR_RETURN(made.emplace_back(),
                             sessions_.table().Find({id, creation.tenant}, cancel));
  }
  return made;
}

absl::StatusOr<std::vector<SessionPtr>> SessionFleet::FindMade(const Creation& creation,
                                                               const std::stop_token& cancel) {
  return Create(
      creation, [] { return std::vector<SessionPtr>(); }, cancel);
}

absl::StatusOr<std::vector<SessionPtr>> SessionFleet::Create(const Creation& creation, Make make,
                                                             const std::stop_token& cancel) {
  const TimePoint deadline = Clock::now() + stall_timeout_;
  Reservations::Hold hold;
  do {
    if (!hold) hold = reservations_.Reserve(creation, deadline, cancel);
    if (!hold) break;
    const Inquiry inquiry = Inquire(creation, cancel);
    if (inquiry.rivals.empty()) {
      absl::StatusOr<std::vector<SessionPtr>> earlier = Conclude(creation, inquiry, cancel);
      return earlier.ok() && earlier->empty() ? make() : std::move(earlier);
    }
    const bool stands_back = *inquiry.rivals.begin() < boot_id_;
    if (stands_back) hold.reset();
    // It stays away for long enough that the other finds the way clear.
    Pause(stands_back ? 5 * kRivalPause : kRivalPause, cancel);
  } while (Clock::now() < deadline && !cancel.stop_requested());
  if (cancel.stop_requested()) return CallerCancelled();
  return Error(absl::StatusCode::kAborted, "another call has been making the same session for ",
               ToSeconds(stall_timeout_), " s; try again");
}

}  // namespace kvrelay
