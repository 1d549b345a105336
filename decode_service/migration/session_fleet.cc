#include "decode_service/migration/session_fleet.h"

#include <chrono>
#include <utility>

#include "decode_service/migration/drain.h"
#include "decode_service/sessions/state_dir.h"

namespace kvrelay {

SessionFleet::SessionFleet(Sessions& sessions, const RoleContext& context,
                           std::vector<Address> peers)
    : sessions_(sessions),
      gate_(context.gate),
      stall_timeout_(context.options.stall_timeout),
      drain_time_(context.options.drain_timeout - context.options.drain_delay),
      // The peers presumably keep their sessions as this worker does.
      peers_(std::move(peers), context.credentials, context.options.resolve_period,
             /*have_disks=*/sessions.is_durable()),
      lister_(sessions, peers_, reservations_, stall_timeout_),
      creator_(sessions.table(), peers_, reservations_, lister_, stall_timeout_),
      migrator_(sessions, peers_, stall_timeout_) {}

absl::StatusOr<std::vector<SessionPtr>> SessionFleet::Create(const Creation& creation, Make make,
                                                             const std::stop_token& cancel) {
  return creator_.Create(creation, make, cancel);
}

absl::StatusOr<std::vector<SessionPtr>> SessionFleet::FindMade(const Creation& creation,
                                                               const std::stop_token& cancel) {
  const auto make_nothing = [] { return std::vector<SessionPtr>(); };
  return creator_.Create(creation, make_nothing, cancel);
}

std::optional<absl::Status> SessionFleet::DropUnusable(const SessionKey& key,
                                                       const std::stop_token& cancel) {
  return migrator_.DropUnusable(key, cancel);
}

absl::StatusOr<v1::ListSessionsResponse> SessionFleet::List(Tenant tenant, const std::string& name,
                                                            const std::stop_token& cancel) const {
  return lister_.List(tenant, name, cancel);
}

void SessionFleet::Drain(const std::stop_token& stop) {
  if (!has_peers()) return;
  has_drained_ =
      DrainSessions({sessions_, peers_, migrator_, gate_, stall_timeout_, drain_time_}, stop);
  // Peers miss a worker that leaves with a disk, unless they know that the disk is empty.
  if (has_drained_ && sessions_.is_durable()) {
    peers_.AskAll<v1::AnnounceExitResponse>({"AnnounceExit", std::chrono::seconds(2), stop},
                                            v1::AnnounceExitRequest());
  }
}

absl::Status SessionFleet::CheckNothingIsLost() const {
  const int64_t num_lost = sessions_.is_durable() ? 0 : CountSessionsLeft(sessions_.table());
  if (num_lost == 0) return absl::OkStatus();
  return Error(absl::StatusCode::kDataLoss, num_lost,
               num_lost == 1 ? " session is lost" : " sessions are lost",
               ": --state-dir is off, and no peer has taken over");
}

void SessionFleet::AddMetrics(MetricsPage& page) const {
  const SessionTable& table = sessions_.table();
  page.Gauge("sessions", "Sessions on this worker.", "standing",
             {{"owned", table.Count(OwnershipState::kOwned)},
              {"arriving", table.Count(OwnershipState::kArriving)},
              {"fenced", table.Count(OwnershipState::kFenced)},
              {"unreadable", table.Count(OwnershipState::kUnreadable)}});
  const ResponseIndex::Totals responses = table.response_totals();
  page.Gauge("stored_responses", "Stored responses on this worker.", responses.count);
  page.Gauge("stored_response_bytes", "The size of their texts and tokens.", responses.size_bytes);
  StateDir* const dir = sessions_.dir();
  page.Counter("state_dir_errors", "Reads and writes of the state directory that failed.",
               "operation",
               {{"read", dir ? dir->read_errors().count() : 0},
                {"write", dir ? dir->write_errors().count() : 0}});
  page.Counter("takeovers", "Sessions called for from a peer.", "outcome",
               {{"ok", migrator_.num_taken()}, {"failed", migrator_.num_failed()}});
}

}  // namespace kvrelay
