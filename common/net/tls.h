#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <string>

#include "common/net/reloading.h"

struct ssl_ctx_st;

namespace kvrelay {

// Paths of PEM files. Each may be empty.
struct TlsFiles {
  std::string cert;  // Our own certificate, followed by its chain.
  std::string key;
  std::string ca;  // The authority that signs the other side's certificate.
};

// The validated contents of those files at one moment.
struct TlsMaterial {
  std::string cert;
  std::string key;
  std::string ca;
  // OpenSSL's context for a server. If there is a `ca`, it demands a certificate of each client.
  std::shared_ptr<ssl_ctx_st> context;
};

// TLS files that are reloaded when they change. gRPC has its own file watcher, but that picks up
// half-written files and then fails every handshake.
using Tls = Reloading<const TlsMaterial>;

// Loads and validates the files. An error says what is wrong with which one.
absl::StatusOr<std::shared_ptr<Tls>> OpenTls(const TlsFiles& files);

}  // namespace kvrelay
