#pragma once

#include <absl/status/statusor.h>

#include <stop_token>
#include <vector>

#include "decode_service/migration/listing.h"
#include "decode_service/migration/peers.h"
#include "decode_service/migration/reservations.h"
#include "decode_service/serving/session_directory.h"
#include "decode_service/sessions/session_table.h"

namespace kvrelay {

// Makes sure that, over all the peers, a name is given only once, and that all the tries of a call
// make only one set of sessions. Thread-safe; calls block.
//
// A worker first reserves the names and the creation key for itself, and only then asks its peers
// about them. So of two workers that do this at once, at least one sees the other's reservation or
// its finished session. If each sees the other's, the one with the higher boot id backs off.
class SessionCreator {
 public:
  SessionCreator(SessionTable& table, Peers& peers, Reservations& reservations,
                 const SessionLister& lister, Duration stall_timeout)
      : table_(table),
        peers_(peers),
        reservations_(reservations),
        lister_(lister),
        stall_timeout_(stall_timeout) {}

  // See SessionDirectory::Create().
  absl::StatusOr<std::vector<SessionPtr>> Create(const Creation& creation,
                                                 SessionDirectory::Make make,
                                                 const std::stop_token& cancel) const;

 private:
  struct Conflicts;

  Conflicts FindConflicts(const Creation& creation, const std::stop_token& cancel) const;
  Conflicts FindConflictsOnce(const Creation& creation, const std::stop_token& cancel) const;
  // Returns the sessions of an earlier try, none if the call may go ahead, or why it may not.
  absl::StatusOr<std::vector<SessionPtr>> Resolve(const Creation& creation,
                                                  const Conflicts& conflicts,
                                                  const std::stop_token& cancel) const;

  SessionTable& table_;
  Peers& peers_;
  Reservations& reservations_;
  const SessionLister& lister_;
  const Duration stall_timeout_;
};

}  // namespace kvrelay
