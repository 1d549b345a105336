#pragma once

#include <absl/status/statusor.h>

#include <stop_token>
#include <string>

#include "decode_service/migration/peers.h"
#include "decode_service/migration/reservations.h"
#include "decode_service/sessions/sessions.h"
#include "kvrelay/v1/peer.pb.h"

namespace kvrelay {

// Lists sessions, and looks names up, over this worker and its peers. Thread-safe; calls block.
class SessionLister {
 public:
  SessionLister(Sessions& sessions, Peers& peers, const Reservations& reservations,
                Duration stall_timeout);

  // Lists the tenant's sessions or, if `name` is not empty, those with that name. Fails with
  // UNAVAILABLE if no worker that answers has the name, and some peer does not answer.
  absl::StatusOr<v1::ListSessionsResponse> List(Tenant tenant, const std::string& name,
                                                const std::stop_token& cancel) const;

  // Answers for this worker alone.
  v1::ListOwnSessionsResponse ListOwn(const v1::ListOwnSessionsRequest& request) const;

  // Identifies this process, which its peers may know by several addresses.
  const std::string& boot_id() const { return boot_id_; }

 private:
  v1::ListSessionsResponse ListOnce(Tenant tenant, const std::string& name,
                                    const std::stop_token& cancel) const;

  Sessions& sessions_;
  Peers& peers_;
  const Reservations& reservations_;
  const Duration stall_timeout_;
  const std::string boot_id_;
};

}  // namespace kvrelay
