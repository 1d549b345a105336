#pragma once

#include <absl/status/status.h>

#include <atomic>
#include <cstdint>
#include <optional>
#include <stop_token>
#include <string>
#include <thread>
#include <vector>

#include "decode_service/migration/peers.h"
#include "decode_service/sessions/sessions.h"

namespace kvrelay {

// Brings sessions to this worker, and settles the takeovers that broke off. There is no registry,
// so it surveys every peer, and gives the answers to the state machine of sessions/ownership.h,
// which makes the decisions. Thread-safe; calls block.
class Migrator {
 public:
  // If the worker has peers, the session table from now on fetches what it lacks through this.
  Migrator(Sessions& sessions, Peers& peers, Duration stall_timeout);
  // No call on the table may be open.
  ~Migrator();

  // Answers a peer's survey.
  v1::LocateSessionResponse Locate(const SessionKey& key) const;

  // Takes a session over for a peer that is draining.
  absl::Status Adopt(const SessionKey& key, const std::stop_token& cancel);

  // See SessionDirectory::DropUnusable().
  std::optional<absl::Status> DropUnusable(const SessionKey& key, const std::stop_token& cancel);

  // Activates or drops each arriving copy and drops each fence, as far as the peers' answers allow.
  // A thread of this class also does so every few seconds, beginning with what a restart has found.
  void SettleAll(SessionKind kind, const std::stop_token& stop);

  void CountBulkTakeovers(int count) { num_taken_ += count; }
  int64_t num_taken() const { return num_taken_; }
  int64_t num_failed() const { return num_failed_; }

 private:
  // A survey, with what an error message needs to say about it.
  struct Findings {
    ownership::Survey survey;
    std::vector<std::string> problems;  // One for each peer that did not answer.
    absl::Status unreadable;            // The error of the first record that cannot be read.
  };

  Findings SurveyPeers(const Session& ours, const std::stop_token& cancel);
  absl::Status Fetch(Arrival arrival, SessionTable::Claim& claim, const std::stop_token& cancel);
  absl::Status Take(Arrival arrival, SessionTable::Claim& claim,
                    const ownership::Transition& request, const std::stop_token& cancel);
  void Settle(const Session& ours, const std::stop_token& stop);

  Sessions& sessions_;
  Peers& peers_;
  const Duration stall_timeout_;
  std::atomic<int64_t> num_taken_ = 0;
  std::atomic<int64_t> num_failed_ = 0;
  std::jthread settler_;  // Last, since it uses all of the above.
};

}  // namespace kvrelay
