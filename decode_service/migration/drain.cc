// The part of SessionFleet that empties a worker before it exits.
#include <absl/functional/function_ref.h>

#include <algorithm>
#include <chrono>
#include <mutex>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "common/base/log.h"
#include "common/base/pause.h"
#include "common/base/units.h"
#include "common/base/work_queue.h"
#include "decode_service/migration/ask_peers.h"
#include "decode_service/migration/bulk_takeover.h"
#include "decode_service/migration/session_fleet.h"

namespace kvrelay {
namespace {

using DrainState = Answer<v1::GetDrainStateResponse>;

constexpr int kMoverThreads = 8;
constexpr int kBulkSessions = 64;
// The sessions that were changed last take their KV along even if their tokens could rebuild it.
constexpr int kWarmSessions = 32;
constexpr std::chrono::seconds kAnswerTimeout(1);
// For a move, `stop` is the deadline: the takeover itself notices a stall.
constexpr std::chrono::hours kMoveTimeout(24);
constexpr int kMaxHopelessPasses = 3;

std::vector<DrainState> AskDrainStates(PeerSet& peers, const std::vector<std::string>& addresses,
                                       const std::stop_token& stop) {
  return Ask<v1::GetDrainStateResponse>(peers, addresses, {"GetDrainState", kAnswerTimeout, stop},
                                        v1::GetDrainStateRequest());
}

void ForEachInParallel(int count, absl::FunctionRef<void(int)> task) {
  WorkQueue movers(kMoverThreads, count);
  for (int i = 0; i < count; ++i) {
    if (!movers.Submit([task, i] { task(i); })) task(i);
  }
}

// The moves of one drain.
class Offers {
 public:
  // No offer is made after `stop`, but sessions that are fenced by then are activated until
  // `activate_until`.
  Offers(Sessions& sessions, PeerSet& peers, Duration stall_timeout, const std::stop_token& stop,
         TimePoint activate_until)
      : sessions_(sessions),
        peers_(peers),
        stall_timeout_(stall_timeout),
        stop_(stop),
        activate_until_(activate_until) {}

  // Offers each session that no call holds to one taker after another. KV that only saves the taker
  // some work goes last, and not after `warm_until`, so that it never costs a session.
  void MakeAll(std::vector<std::string> takers, TimePoint warm_until) {
    takers_ = std::move(takers);
    std::vector<SessionTable::Entry> owned = sessions_.table().InspectAll(Standing::kOwned);
    std::ranges::sort(owned, std::greater(),
                      [](const auto& entry) { return entry.session->changed_unix_ms; });
    const size_t max_warm = Clock::now() < warm_until ? kWarmSessions : 0;
    std::vector<SessionKey> warm, bulk, others;
    for (const auto& [session, is_claimed, is_stored] : owned) {
      if (is_claimed) continue;
      std::vector<SessionKey>& light = warm.size() < max_warm ? warm : bulk;
      (CanMoveWithoutKv(*session) ? light : others).push_back(session->key());
    }
    ForEachInParallel(CeilDiv(std::ssize(bulk), kBulkSessions), [&](int index) {
      const auto rest = std::span(bulk).subspan(int64_t{index} * kBulkSessions);
      OfferMany(rest.first(std::min<size_t>(kBulkSessions, rest.size())), index);
    });
    // Any that did not go in bulk get a takeover of their own.
    others.insert(others.end(), bulk.begin(), bulk.end());
    ForEachInParallel(std::ssize(others),
                      [&](int index) { OfferOne(others[index], index, kMoveTimeout); });
    ForEachInParallel(std::ssize(warm),
                      [&](int index) { OfferOne(warm[index], index, warm_until - Clock::now()); });
  }

  // Asks again for the activation of the sessions that are still fenced.
  void FinishAll() {
    std::erase_if(handovers_, [&](const Handover& handover) {
      return kvrelay::CountUnfinished(sessions_, handover) == 0;
    });
    if (handovers_.empty()) return;
    ForEachInParallel(std::ssize(handovers_), [&](int index) { Finish(handovers_[index]); });
  }

  int CountUnfinished() const {
    int count = 0;
    for (const Handover& handover : handovers_)
      count += kvrelay::CountUnfinished(sessions_, handover);
    return count;
  }

  // The sessions that are known to be active on a peer.
  int CountMoved() const { return num_given_ - CountUnfinished(); }
  const std::string& last_problem() const { return last_problem_; }

 private:
  const std::string& Taker(size_t index) const { return takers_[index % takers_.size()]; }

  void OfferMany(std::span<const SessionKey> keys, int index) {
    for (size_t i = 0; i < takers_.size() && !stop_.stop_requested(); ++i) {
      absl::StatusOr<Handover> handover =
          HandOver(sessions_, keys, peers_, Taker(index + i), stall_timeout_, stop_);
      if (handover.ok()) Finish(*handover);
      const std::lock_guard lock(mutex_);
      if (handover.ok()) {
        num_given_ += handover->request.keys_size();
        return handovers_.push_back(*std::move(handover));
      }
      last_problem_ = MessageOf(handover.status());
    }
  }

  void Finish(const Handover& handover) {
    const absl::Status status = FinishHandover(
        sessions_, handover, peers_, std::min(Clock::now() + stall_timeout_, activate_until_));
    const std::lock_guard lock(mutex_);
    if (!status.ok()) last_problem_ = MessageOf(status);
  }

  void OfferOne(const SessionKey& key, int index, Duration timeout) {
    const auto entry = sessions_.table().Inspect(key);
    if (!entry || entry->session->standing != Standing::kOwned || timeout <= Duration()) return;
    v1::AdoptSessionRequest request;
    *request.mutable_key() = ToProto(key);
    for (size_t i = 0; i < takers_.size() && !stop_.stop_requested(); ++i) {
      const auto answer = Ask<v1::AdoptSessionResponse>(
          peers_, {Taker(index + i)}, {"AdoptSession", timeout, stop_}, request)[0];
      const std::lock_guard lock(mutex_);
      if (answer.status.ok()) return void(++num_given_);
      last_problem_ = answer.Problem();
      if (absl::IsDeadlineExceeded(answer.status)) return;
    }
  }

  Sessions& sessions_;
  PeerSet& peers_;
  const Duration stall_timeout_;
  const std::stop_token& stop_;
  const TimePoint activate_until_;
  std::vector<std::string> takers_;
  std::mutex mutex_;  // guards what follows while the movers run
  int num_given_ = 0;
  std::vector<Handover> handovers_;
  std::string last_problem_ = "no peer takes any, or time ran out";
};

void WarnOfSessionsLeft(Sessions& sessions, const std::string& cause) {
  const SessionTable& table = sessions.table();
  if (const int64_t count = table.Count(Standing::kOwned) + table.Count(Standing::kArriving);
      count > 0) {
    LogWarning(count, " sessions found no new owner",
               sessions.is_durable() ? ", and stay in --state-dir: " : ": ", cause);
  }
  if (const int64_t count = table.Count(Standing::kFenced); count > 0) {
    LogWarning(count, " sessions are in a takeover that did not finish, and may be unavailable",
               sessions.is_durable() ? " until a worker is started on this --state-dir: " : ": ",
               cause);
  }
}

}  // namespace

int64_t SessionFleet::CountSessionsLeft() const {
  const SessionTable& table = sessions_.table();
  // Until its taker has heard of a fence, it cannot use the session without this worker.
  return table.Count(Standing::kOwned) + table.Count(Standing::kArriving) +
         table.Count(Standing::kFenced);
}

void SessionFleet::Vacate(const std::stop_token& stop) {
  if (!has_peers_) return;
  const TimePoint warm_until = Clock::now() + drain_time_ / 4;
  // `stop` comes at 85% of the drain's time. The last activations get half of what is then left.
  Offers offers(sessions_, peers_, stall_timeout_, stop, Clock::now() + drain_time_ * 37 / 40);
  for (int num_hopeless = 0; !stop.stop_requested() && num_hopeless < kMaxHopelessPasses;) {
    const bool is_idle = gate_.is_idle();  // an open call may yet make a session
    if (CountSessionsLeft() == 0) {
      if (is_idle) break;
      Pause(std::chrono::milliseconds(10), stop);
      continue;
    }
    const int num_moved_before = offers.CountMoved();
    peers_.Refresh();
    offers.FinishAll();
    SettleAll(stop);
    std::vector<std::string> takers;
    bool are_all_draining = true;  // this worker may be among them
    for (const auto& [address, status, state] : AskDrainStates(peers_, Addresses(), stop)) {
      are_all_draining &= state.draining();
      if (status.ok() && !state.draining()) takers.push_back(address);
    }
    if (!takers.empty()) offers.MakeAll(std::move(takers), warm_until);
    const bool is_stuck = offers.CountMoved() == num_moved_before;
    // Sessions that would be lost or stranded are worth waiting for a peer that is down or busy.
    const bool may_leave =
        (are_all_draining || sessions_.is_durable()) && offers.CountUnfinished() == 0;
    num_hopeless = is_stuck && is_idle && may_leave ? num_hopeless + 1 : 0;
    if (is_stuck) Pause(std::chrono::milliseconds(is_idle ? 400 : 50), stop);
  }
  offers.FinishAll();
  if (const int num_moved = offers.CountMoved(); num_moved > 0)
    LogInfo("peers have taken over ", num_moved, " sessions");
  if (CountSessionsLeft() > 0) return WarnOfSessionsLeft(sessions_, offers.last_problem());
  has_vacated_ = true;
  if (!sessions_.is_durable()) return;
  Ask<v1::AnnounceExitResponse>(peers_, Addresses(), {"AnnounceExit", 2 * kAnswerTimeout, stop},
                                v1::AnnounceExitRequest());
}

absl::Status SessionFleet::CheckNothingIsLost() const {
  const int64_t num_lost = sessions_.is_durable() ? 0 : CountSessionsLeft();
  if (num_lost == 0) return absl::OkStatus();
  return Error(absl::StatusCode::kDataLoss, num_lost,
               num_lost == 1 ? " session is lost" : " sessions are lost",
               ": --state-dir is off, and no peer has taken over");
}

void SessionFleet::NoteExit(const std::stop_token& cancel) {
  for (const auto& [address, status, state] : AskDrainStates(peers_, Addresses(), cancel)) {
    if (state.vacated()) roster_.NoteVacated(address, Clock::now());
  }
}

}  // namespace kvrelay
