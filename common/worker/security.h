#pragma once

#include <absl/status/statusor.h>

#include <memory>

#include "common/net/grpc_setup.h"
#include "common/server/key_file.h"
#include "common/worker/options.h"

namespace kvrelay {

// The keys and certificates that a worker's flags name, loaded from their files.
struct Security {
  // Each is null if it is not in use.
  std::shared_ptr<const KeyFile> api_keys;
  std::shared_ptr<const KeyFile> worker_keys;
  std::shared_ptr<Tls> tls;
  Credentials credentials;  // For calling other workers.

  static absl::StatusOr<Security> Open(const WorkerOptions& options);
};

// Refuses a listener that other machines can reach, if its callers need neither a key nor a client
// certificate and --allow-anonymous was not given. `serves_workers` says whether other workers call
// this one, for hand-offs or session migration.
absl::Status CheckExposure(const WorkerOptions& options, bool serves_clients, bool serves_workers);

}  // namespace kvrelay
