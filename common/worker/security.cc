#include "common/worker/security.h"

#include <string>
#include <string_view>

#include "common/base/log.h"
#include "common/base/status.h"

namespace kvrelay {
namespace {

// One kind of call, and the flag that asks its callers for a key.
struct Guard {
  std::string_view key_flag;
  const std::string& key_file;
  std::string_view risk;
};

absl::Status CheckListener(const WorkerOptions& options, std::string_view flag,
                           const Address& address, const Guard& guard) {
  if (!guard.key_file.empty() || !options.tls.ca.empty() || IsLoopback(address))
    return absl::OkStatus();
  const std::string danger =
      Cat("anyone who can reach ", flag, " ", address.ToString(), " can ", guard.risk);
  if (options.allows_anonymous) {
    LogWarning(danger);
    return absl::OkStatus();
  }
  return InvalidArgument(danger, "; give ", guard.key_flag,
                         " or --tls-client-ca, or --allow-anonymous on a network that you trust");
}

}  // namespace

absl::StatusOr<Security> Security::Open(const WorkerOptions& options) {
  Security security;
  KVRELAY_ASSIGN_OR_RETURN(security.api_keys, KeyFile::Open(options.api_keys_file));
  KVRELAY_ASSIGN_OR_RETURN(security.worker_keys, KeyFile::Open(options.worker_key_file));
  if (const std::shared_ptr<const KeyFile> keys = security.worker_keys) {
    if (security.api_keys && security.api_keys->Find(keys->first_key())) {
      return InvalidArgument(
          "the worker key is an API key too, which would open every session to its holder");
    }
    security.credentials.key = [keys] { return keys->first_key(); };
  }
  const TlsFiles& files = options.tls;
  if (files.cert.empty()) return security;
  KVRELAY_ASSIGN_OR_RETURN(security.tls, OpenTls(files));
  security.credentials.peer_name = options.tls_peer_name;
  KVRELAY_ASSIGN_OR_RETURN(
      security.credentials.tls,
      OpenTls({files.cert, files.key, options.tls_ca.empty() ? files.ca : options.tls_ca}));
  return security;
}

absl::Status CheckExposure(const WorkerOptions& options, bool serves_clients, bool serves_workers) {
  if (serves_clients) {
    KVRELAY_RETURN_IF_ERROR(CheckListener(
        options, "--listen", options.listen,
        {"--api-keys-file", options.api_keys_file, "list, read and delete every session"}));
    KVRELAY_RETURN_IF_ERROR(
        CheckListener(options, "--http", options.HttpAddress(),
                      {"--api-keys-file", options.api_keys_file, "use the model"}));
  }
  if (serves_workers) {
    KVRELAY_RETURN_IF_ERROR(
        CheckListener(options, "--listen", options.listen,
                      {"--worker-key-file", options.worker_key_file, "pose as a worker"}));
  }
  const bool has_keys = !options.api_keys_file.empty() || !options.worker_key_file.empty();
  const bool is_local =
      IsLoopback(options.listen) && (!serves_clients || IsLoopback(options.HttpAddress()));
  if (has_keys && !is_local && options.tls.cert.empty())
    LogWarning("keys and prompts reach this worker unencrypted; see --tls-cert");
  return absl::OkStatus();
}

}  // namespace kvrelay
