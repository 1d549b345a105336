// The part of SessionFleet that empties a worker before it exits.
#include <functional>

#include "common/base/log.h"
#include "common/base/pause.h"
#include "common/base/work_queue.h"
#include "decode_service/fleet/ask_peers.h"
#include "decode_service/fleet/session_fleet.h"

namespace kvrelay {
namespace {

using DrainState = Answer<v1::GetDrainStateResponse>;

constexpr int kMoverThreads = 8;
constexpr std::chrono::seconds kAnswerTimeout(1);
// For a move, `stop` is the deadline: the takeover itself notices a stall.
constexpr std::chrono::hours kMoveTimeout(24);
constexpr int kMaxHopelessPasses = 3;

std::vector<DrainState> AskDrainStates(PeerSet& peers, const std::vector<std::string>& addresses,
                                       const std::stop_token& stop) {
  return Ask<v1::GetDrainStateResponse>(peers, addresses, {"GetDrainState", kAnswerTimeout, stop},
                                        v1::GetDrainStateRequest());
}

// Offers each session that no call holds to one of `takers` after another. Returns how many moved.
int OfferAll(const std::vector<SessionTable::Entry>& owned, PeerSet& peers,
             const std::vector<std::string>& takers, std::string& last_problem,
             const std::stop_token& stop) {
  std::mutex mutex;
  int num_moved = 0;
  const auto offer = [&](size_t index) {
    v1::AdoptSessionRequest request;
    *request.mutable_key() = ToProto(owned[index].session->key());
    for (size_t i = 0; i < takers.size() && !stop.stop_requested(); ++i) {
      const auto answer =
          Ask<v1::AdoptSessionResponse>(peers, {takers[(index + i) % takers.size()]},
                                        {"AdoptSession", kMoveTimeout, stop}, request)
              .front();
      const std::lock_guard lock(mutex);
      if (answer.status.ok()) return void(++num_moved);
      last_problem = answer.Problem();
    }
  };
  {
    WorkQueue movers(kMoverThreads, std::ssize(owned));
    for (size_t i = 0; i < owned.size(); ++i) {
      if (!owned[i].is_claimed && !movers.Submit(std::bind_front(offer, i))) offer(i);
    }
  }
  return num_moved;
}

}  // namespace

void SessionFleet::Vacate(const std::stop_token& stop) {
  if (!has_peers_) return;
  const SessionTable& table = sessions_.table();
  const auto count_left = [&] {
    return table.Count(Standing::kOwned) + table.Count(Standing::kArriving);
  };
  std::string last_problem = "no peer takes any, or time ran out";
  int num_moved = 0;
  for (int num_hopeless = 0; !stop.stop_requested() && num_hopeless < kMaxHopelessPasses;) {
    const bool is_idle = gate_.is_idle();  // an open call may yet make a session
    if (count_left() == 0) {
      if (is_idle) break;
      Pause(std::chrono::milliseconds(10), stop);
      continue;
    }
    peers_.Refresh();
    SettleAll(stop);
    std::vector<std::string> takers;
    bool are_all_draining = true;  // this worker may be among them
    for (const auto& [address, status, state] : AskDrainStates(peers_, Addresses(), stop)) {
      are_all_draining &= state.draining();
      if (status.ok() && !state.draining()) takers.push_back(address);
    }
    const int count =
        OfferAll(table.InspectAll(Standing::kOwned), peers_, takers, last_problem, stop);
    num_moved += count;
    // Sessions that would be lost are worth waiting for a peer that is down or busy.
    num_hopeless = count == 0 && is_idle && (are_all_draining || sessions_.is_durable())
                       ? num_hopeless + 1
                       : 0;
    if (count == 0) Pause(std::chrono::milliseconds(is_idle ? 400 : 50), stop);
  }
  if (num_moved > 0) LogInfo("peers have taken over ", num_moved, " sessions");
  if (const int64_t num_left = count_left(); num_left > 0) {
    return LogWarning(
        num_left, " sessions found no new owner, and ",
        sessions_.is_durable() ? "stay in --state-dir: " : "are lost: ", last_problem);
  }
  has_vacated_ = true;
  if (!sessions_.is_durable()) return;
  Ask<v1::AnnounceExitResponse>(peers_, Addresses(), {"AnnounceExit", 2 * kAnswerTimeout, stop},
                                v1::AnnounceExitRequest());
}

void SessionFleet::NoteExit(const std::stop_token& cancel) {
  for (const auto& [address, status, state] : AskDrainStates(peers_, Addresses(), cancel)) {
    if (state.vacated()) roster_.NoteVacated(address, Clock::now());
  }
}

}  // namespace kvrelay
