#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <atomic>
#include <optional>
#include <stop_token>
#include <string>
#include <thread>
#include <vector>

#include "common/net/peer_set.h"
#include "common/worker/worker.h"
#include "decode_service/migration/membership.h"
#include "decode_service/migration/reservations.h"
#include "decode_service/sessions/sessions.h"
#include "kvrelay/v1/peer.pb.h"

namespace kvrelay {

// Makes the sessions of a decode worker's peers reachable through it: the table takes over
// whichever it is asked for. There is no registry, so it asks every peer. Thread-safe; calls block.
class SessionFleet {
 public:
  SessionFleet(Sessions& sessions, const RoleContext& context, std::vector<Address> peers);
  // No call on the table may be open.
  ~SessionFleet();

  // Ours and the peers'. UNAVAILABLE if nobody has the name, and some peer does not answer.
  absl::StatusOr<v1::ListSessionsResponse> List(Tenant tenant, const std::string& name,
                                                const std::stop_token& cancel);
  v1::ListOwnSessionsResponse ListOwn(const v1::ListOwnSessionsRequest& request) const;

  // Returns the sessions that an earlier try of the call made on any worker that answers, or else
  // those that `make` adds to the table. No other worker can give their names meanwhile.
  // ALREADY_EXISTS if a name is taken, and UNAVAILABLE if a peer that might have it does not
  // answer.
  using Make = absl::FunctionRef<absl::StatusOr<std::vector<SessionPtr>>()>;
  absl::StatusOr<std::vector<SessionPtr>> Create(const Creation& creation, Make make,
                                                 const std::stop_token& cancel);
  // The same, but it makes nothing: the result is empty if the call could go ahead now.
  absl::StatusOr<std::vector<SessionPtr>> FindMade(const Creation& creation,
                                                   const std::stop_token& cancel);

  // Takes a session over from a peer that is draining.
  absl::Status Adopt(const SessionKey& key, const std::stop_token& cancel);
  void CountAdopted(int count) { num_taken_ += count; }

  // Removes a session that is unreadable here, or is arriving from an owner that has forgotten it.
  // Returns nothing if it is neither.
  std::optional<absl::Status> DropUnusable(const SessionKey& key, const std::stop_token& cancel);

  // Has the peers take every session. The gate must be closed.
  void Vacate(const std::stop_token& stop);
  bool has_vacated() const { return has_vacated_; }
  // DATA_LOSS if sessions would end with the process.
  absl::Status CheckNothingIsLost() const;
  // Finds out which peer has vacated.
  void NoteExit(const std::stop_token& cancel);

  bool has_peers() const { return has_peers_; }
  void AddMetrics(MetricsPage& page) const;

 private:
  struct Inquiry;
  struct Survey;

  std::vector<std::string> Addresses() const;
  // A problem for each peer that has gone with its sessions on its disk.
  std::vector<std::string> Absentees();
  v1::ListSessionsResponse ListOnce(Tenant tenant, const std::string& name,
                                    const std::stop_token& cancel);
  Inquiry InquireOnce(const Creation& creation, const std::stop_token& cancel);
  Inquiry Inquire(const Creation& creation, const std::stop_token& cancel);
  // The sessions of an earlier try, none if the call may go ahead, or why it may not.
  absl::StatusOr<std::vector<SessionPtr>> Conclude(const Creation& creation, const Inquiry& inquiry,
                                                   const std::stop_token& cancel);
  Survey Locate(const Session& ours, const std::stop_token& cancel);
  absl::Status Fetch(Arrival arrival, Sessions::Claim& claim, const std::stop_token& cancel);
  absl::Status Take(Arrival arrival, Sessions::Claim& claim, const Survey& survey,
                    const std::stop_token& cancel);
  // Ends the doubt that an interrupted takeover has left, if the peers' answers allow.
  void Settle(const SessionPtr& ours, const std::stop_token& stop);
  void SettleAll(const std::stop_token& stop);
  int64_t CountSessionsLeft() const;

  Sessions& sessions_;
  const CallGate& gate_;
  const Duration stall_timeout_;
  const Duration drain_time_;
  const bool has_peers_;
  const std::string boot_id_;
  PeerSet peers_;
  Membership roster_;
  Reservations reservations_;
  std::atomic<bool> has_vacated_ = false;
  std::atomic<int64_t> num_taken_ = 0;
  std::atomic<int64_t> num_failed_ = 0;
  std::jthread settler_;  // last, since it uses all of the above
};

}  // namespace kvrelay
