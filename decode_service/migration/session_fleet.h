#pragma once

#include <absl/status/statusor.h>

#include <atomic>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "common/worker/worker.h"
#include "decode_service/migration/creation.h"
#include "decode_service/migration/listing.h"
#include "decode_service/migration/migrator.h"
#include "decode_service/migration/peers.h"
#include "decode_service/migration/reservations.h"
#include "decode_service/serving/session_directory.h"
#include "decode_service/sessions/sessions.h"

namespace kvrelay {

// Makes the sessions of a decode worker's peers reachable through it. This is the entry to the
// folder, and owns its parts. Thread-safe; calls block.
class SessionFleet final : public SessionDirectory {
 public:
  // `peers` may be empty.
  SessionFleet(Sessions& sessions, const RoleContext& context, std::vector<Address> peers);

  absl::StatusOr<std::vector<SessionPtr>> Create(const Creation& creation, Make make,
                                                 const std::stop_token& cancel) override;
  absl::StatusOr<std::vector<SessionPtr>> FindMade(const Creation& creation,
                                                   const std::stop_token& cancel) override;
  std::optional<absl::Status> DropUnusable(const SessionKey& key,
                                           const std::stop_token& cancel) override;

  // See SessionLister::List().
  absl::StatusOr<v1::ListSessionsResponse> List(Tenant tenant, const std::string& name,
                                                const std::stop_token& cancel) const;

  // Moves every session to the peers, or as many as it can before `stop`. The call gate must be
  // closed.
  void Drain(const std::stop_token& stop);
  // Whether a drain has left no session here.
  bool has_drained() const { return has_drained_; }
  // Fails with DATA_LOSS if sessions would end with the process.
  absl::Status CheckNothingIsLost() const;

  bool has_peers() const { return peers_.are_configured(); }
  void AddMetrics(MetricsPage& page) const;

  // For the peer service.
  Peers& peers() { return peers_; }
  const SessionLister& lister() const { return lister_; }
  Migrator& migrator() { return migrator_; }

 private:
  Sessions& sessions_;
  const CallGate& gate_;
  const Duration stall_timeout_;
  const Duration drain_time_;
  std::atomic<bool> has_drained_ = false;
  Peers peers_;
  Reservations reservations_;
  const SessionLister lister_;
  const SessionCreator creator_;
  Migrator migrator_;
};

}  // namespace kvrelay
