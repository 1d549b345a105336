#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "common/base/tenant.h"
#include "decode_service/sessions/session.h"

namespace kvrelay {

// A call that makes sessions.
struct Creation {
  Tenant tenant = kNoTenant;
  std::vector<std::string> names;  // One for each session. Any may be empty.
  std::string key;                 // The same for each try of the call, or empty.
};

// The decisions about sessions that a worker cannot make without asking its peers. Thread-safe;
// calls block.
class SessionDirectory {
 public:
  using Make = absl::FunctionRef<absl::StatusOr<std::vector<SessionPtr>>()>;

  virtual ~SessionDirectory() = default;

  // Returns the sessions that an earlier try of the call made on any worker that answers, or else
  // those that `make` adds to the table. No other worker can give out their names meanwhile.
  // Fails with ALREADY_EXISTS if a name is taken, and with UNAVAILABLE if a peer that might have it
  // does not answer.
  virtual absl::StatusOr<std::vector<SessionPtr>> Create(const Creation& creation, Make make,
                                                         const std::stop_token& cancel) = 0;

  // Like Create(), but makes nothing. The result is empty if the call could go ahead now.
  virtual absl::StatusOr<std::vector<SessionPtr>> FindMade(const Creation& creation,
                                                           const std::stop_token& cancel) = 0;

  // Removes a session that is unreadable here, or is arriving from an owner that has forgotten it.
  // Returns nullopt if the session is neither.
  virtual std::optional<absl::Status> DropUnusable(const SessionKey& key,
                                                   const std::stop_token& cancel) = 0;
};

}  // namespace kvrelay
