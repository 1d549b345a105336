#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <string>

#include "common/net/reloading.h"

struct ssl_ctx_st;

namespace kvrelay {

// Paths of PEM files. Each may be empty.
struct TlsFiles {
  std::string cert;  // our own, followed by its chain
  std::string key;
  std::string ca;  // signs the certificates of the other side
};

// What those files held at one time, found valid.
struct TlsMaterial {
  std::string cert;
  std::string key;
  std::string ca;
  // OpenSSL's, for a server. It demands a certificate of each client if there is a `ca`.
  std::shared_ptr<ssl_ctx_st> context;
};

// gRPC can watch files itself, but takes up one that is half written and then fails every
// handshake.
using Tls = Reloading<const TlsMaterial>;

// An error says what is wrong with which file.
absl::StatusOr<std::shared_ptr<Tls>> OpenTls(const TlsFiles& files);

}  // namespace kvrelay
