#include "decode_service/migration/drain.h"

#include <absl/functional/function_ref.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "common/base/log.h"
#include "common/base/pause.h"
#include "common/base/units.h"
#include "common/base/work_queue.h"
#include "decode_service/migration/bulk_takeover.h"
#include "decode_service/migration/session_messages.h"

namespace kvrelay {
namespace {

constexpr int kMoverThreads = 8;
constexpr int kBulkSessions = 64;
// The most recently changed sessions are warm: they take their KV along even though their tokens
// could rebuild it.
constexpr int kWarmSessions = 32;
// A move needs no timeout of its own: the drain's `stop` ends it, and a takeover notices a stall.
constexpr std::chrono::hours kMoveTimeout(24);
constexpr int kMaxHopelessPasses = 3;
constexpr std::chrono::seconds kResponsesTime(3);

void ForEachInParallel(int count, absl::FunctionRef<void(int)> task) {
  WorkQueue movers(kMoverThreads, count);
  for (int i = 0; i < count; ++i) {
    if (!movers.Submit([task, i] { task(i); })) task(i);
  }
}

// Offers sessions to peers, and keeps count over the passes of one drain.
class Offers {
 public:
  // No offer is made after `stop`, which comes at 85% of the drain's time. Sessions that are fenced
  // by then get half of the remaining time to be activated.
  Offers(const DrainContext& context, const std::stop_token& stop)
      : context_(context),
        table_(context.sessions.table()),
        stop_(stop),
        warm_until_(Clock::now() + context.drain_time / 4),
        activate_until_(Clock::now() + context.drain_time * 37 / 40) {}

  // Offers each unclaimed session to one taker after another. A session is offered with its KV
  // last, once, and only early in the drain, because the KV merely saves the taker some work and
  // must never cost a session.
  void MakeAll(SessionKind kind, std::vector<std::string> takers) {
    takers_ = std::move(takers);
    std::vector<SessionTable::Entry> owned = table_.InspectAll(OwnershipState::kOwned, kind);
    std::ranges::sort(owned, std::greater(),
                      [](const auto& entry) { return entry.session->changed_unix_ms; });
    const size_t max_warm =
        kind == SessionKind::kUser && Clock::now() < warm_until_ ? kWarmSessions : 0;
    std::vector<SessionKey> warm, bulk, singles;
    for (const auto& [session, is_claimed, is_stored] : owned) {
      if (is_claimed) continue;
      if (!CanMoveWithoutKv(*session)) {
        singles.push_back(session->key());
      } else if (warm.size() < max_warm && offered_warm_.insert(session->id).second) {
        warm.push_back(session->key());
      } else {
        bulk.push_back(session->key());
      }
    }
    ForEachInParallel(CeilDiv(std::ssize(bulk), kBulkSessions), [&](int index) {
      const auto rest = std::span(bulk).subspan(int64_t{index} * kBulkSessions);
      OfferMany(rest.first(std::min<size_t>(kBulkSessions, rest.size())), index);
    });
    // Any session that did not go in bulk gets a takeover of its own.
    singles.insert(singles.end(), bulk.begin(), bulk.end());
    ForEachInParallel(std::ssize(singles),
                      [&](int index) { OfferOne(singles[index], index, kMoveTimeout); });
    ForEachInParallel(std::ssize(warm),
                      [&](int index) { OfferOne(warm[index], index, warm_until_ - Clock::now()); });
  }

  // Asks again for the activation of the sessions that are still fenced.
  void RetryActivations() {
    std::erase_if(batches_,
                  [&](const FencedBatch& batch) { return CountStillFenced(table_, batch) == 0; });
    if (batches_.empty()) return;
    ForEachInParallel(std::ssize(batches_), [&](int index) { Activate(batches_[index]); });
  }

  int CountAwaitingActivation() const {
    int count = 0;
    for (const FencedBatch& batch : batches_) count += CountStillFenced(table_, batch);
    return count;
  }

  // Counts the sessions that are known to be active on a peer.
  int CountMoved() const { return num_given_ - CountAwaitingActivation(); }
  const std::string& last_problem() const { return last_problem_; }

 private:
  // Each offer begins with another taker, which spreads the sessions over them.
  const std::string& TakerAt(size_t index) const { return takers_[index % takers_.size()]; }

  void OfferMany(std::span<const SessionKey> keys, int index) {
    for (size_t i = 0; i < takers_.size() && !stop_.stop_requested(); ++i) {
      absl::StatusOr<FencedBatch> batch =
          StoreAndFence(context_.sessions, keys, context_.peers, TakerAt(index + i),
                        context_.stall_timeout, stop_);
      if (batch.ok()) Activate(*batch);
      const std::lock_guard lock(mutex_);
      if (batch.ok()) {
        num_given_ += batch->request.keys_size();
        batches_.push_back(*std::move(batch));
        return;
      }
      last_problem_ = MessageOf(batch.status());
    }
  }

  void Activate(const FencedBatch& batch) {
    const TimePoint deadline = std::min(Clock::now() + context_.stall_timeout, activate_until_);
    const absl::Status status = ActivateOnTaker(table_, batch, context_.peers, deadline);
    const std::lock_guard lock(mutex_);
    if (!status.ok()) last_problem_ = MessageOf(status);
  }

  void OfferOne(const SessionKey& key, int index, Duration timeout) {
    const auto entry = table_.Inspect(key);
    if (!entry || entry->session->state() != OwnershipState::kOwned || timeout <= Duration())
      return;
    v1::AdoptSessionRequest request;
    *request.mutable_key() = ToProto(key);
    for (size_t i = 0; i < takers_.size() && !stop_.stop_requested(); ++i) {
      const auto reply = context_.peers.AskOne<v1::AdoptSessionResponse>(
          TakerAt(index + i), {"AdoptSession", timeout, stop_}, request);
      const std::lock_guard lock(mutex_);
      if (reply.status.ok()) {
        ++num_given_;
        return;
      }
      last_problem_ = reply.Problem();
      if (absl::IsDeadlineExceeded(reply.status)) return;
    }
  }

  const DrainContext& context_;
  SessionTable& table_;
  const std::stop_token& stop_;
  const TimePoint warm_until_;
  const TimePoint activate_until_;
  std::vector<std::string> takers_;
  std::set<std::string> offered_warm_;  // Session ids.
  std::mutex mutex_;                    // Guards the members below while the mover threads run.
  int num_given_ = 0;
  std::vector<FencedBatch> batches_;
  std::string last_problem_ = "no peer takes any, or time ran out";
};

// Stored responses are not worth waiting for. They get one pass, newest first, for a short time.
void OfferResponses(const DrainContext& context, const std::stop_token& stop) {
  if (stop.stop_requested() || context.sessions.table().response_totals().count == 0) return;
  std::stop_source time_up;
  const std::stop_callback on_stop(stop, [&] { time_up.request_stop(); });
  const std::jthread timer([&](const std::stop_token& done) {
    Pause(kResponsesTime, done);
    time_up.request_stop();
  });
  const std::stop_token give_up = time_up.get_token();
  context.peers.Refresh();
  std::vector<std::string> takers;
  for (const auto& [address, status, state] : context.peers.AskDrainStates(give_up)) {
    if (status.ok() && !state.draining()) takers.push_back(address);
  }
  if (takers.empty()) return;
  Offers offers(context, give_up);
  offers.MakeAll(SessionKind::kResponse, std::move(takers));
  LogInfo("peers have taken over ", offers.CountMoved(), " stored responses");
}

void WarnOfSessionsLeft(Sessions& sessions, const std::string& cause) {
  const SessionTable& table = sessions.table();
  if (const int64_t count =
          table.Count(OwnershipState::kOwned) + table.Count(OwnershipState::kArriving);
      count > 0) {
    LogWarning(count, " sessions found no new owner",
               sessions.is_durable() ? ", and stay in --state-dir: " : ": ", cause);
  }
  if (const int64_t count = table.Count(OwnershipState::kFenced); count > 0) {
    LogWarning(count, " sessions are in a takeover that did not finish, and may be unavailable",
               sessions.is_durable() ? " until a worker is started on this --state-dir: " : ": ",
               cause);
  }
}

}  // namespace

int64_t CountSessionsLeft(const SessionTable& table) {
  return table.Count(OwnershipState::kOwned) + table.Count(OwnershipState::kArriving) +
         table.Count(OwnershipState::kFenced);
}

bool DrainSessions(const DrainContext& context, const std::stop_token& stop) {
  const SessionTable& table = context.sessions.table();
  Offers offers(context, stop);
  for (int num_hopeless = 0; !stop.stop_requested() && num_hopeless < kMaxHopelessPasses;) {
    const bool is_idle = context.gate.is_idle();  // An open call may yet make a session.
    if (CountSessionsLeft(table) == 0) {
      if (is_idle) break;
      Pause(std::chrono::milliseconds(10), stop);
      continue;
    }
    const int num_moved_before = offers.CountMoved();
    context.peers.Refresh();
    offers.RetryActivations();
    context.migrator.SettleAll(SessionKind::kUser, stop);
    std::vector<std::string> takers;
    bool are_all_draining = true;  // This worker may be among the peers.
    for (const auto& [address, status, state] : context.peers.AskDrainStates(stop)) {
      are_all_draining &= state.draining();
      if (status.ok() && !state.draining()) takers.push_back(address);
    }
    if (!takers.empty()) offers.MakeAll(SessionKind::kUser, std::move(takers));
    const bool is_stuck = offers.CountMoved() == num_moved_before;
    // Sessions that would be lost or stranded are worth waiting for a peer that is down or busy.
    const bool may_leave = (are_all_draining || context.sessions.is_durable()) &&
                           offers.CountAwaitingActivation() == 0;
    num_hopeless = is_stuck && is_idle && may_leave ? num_hopeless + 1 : 0;
    if (is_stuck) Pause(std::chrono::milliseconds(is_idle ? 400 : 50), stop);
  }
  offers.RetryActivations();
  if (const int num_moved = offers.CountMoved(); num_moved > 0)
    LogInfo("peers have taken over ", num_moved, " sessions");
  OfferResponses(context, stop);
  if (CountSessionsLeft(table) == 0) return true;
  WarnOfSessionsLeft(context.sessions, offers.last_problem());
  return false;
}

}  // namespace kvrelay
