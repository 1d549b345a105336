// Channels to workers, and the gRPC settings that clients and servers must agree on.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "common/net/address.h"
#include "common/net/tls.h"

namespace grpc {
class Channel;
class ClientContext;
}  // namespace grpc

namespace kvrelay {

// The largest request message that a worker accepts.
inline constexpr int kMaxMessageBytes = 16 << 20;

// The interval of a client's keepalive pings. A server must allow them this often.
inline constexpr int kKeepaliveMillis = 10'000;

// The header that identifies a change to a session, so that a retry is not applied twice.
inline constexpr char kIdempotencyKey[] = "idempotency-key";
// The trailer with a retry hint, which gRPC's own retry policies heed too.
inline constexpr char kRetryTrailer[] = "grpc-retry-pushback-ms";
// The trailer with a random id of the worker's process. It tells a client whether two of its
// connections through a balancer have reached the same worker.
inline constexpr char kWorkerIdTrailer[] = "kvrelay-worker-id";

// How a caller authenticates itself and the worker. By default it does neither.
struct Credentials {
  std::shared_ptr<Tls> tls;  // Without a `ca`, the system's certificates are trusted.
  std::string peer_name;     // The name in the worker's certificate, if that is not its host.
  std::function<std::string()> key;

  // Adds the key to a call's metadata.
  void Present(grpc::ClientContext& context) const;
};

// What a channel carries. On a slow link, the answer to a ping waits behind megabytes of a file, so
// a channel for files waits much longer for it.
enum class Traffic { kCalls, kFiles };

// Opens a channel to `address`, which `host` resolved to. The channel connects at once, and
// reconnects by itself with the certificates that it started with.
std::shared_ptr<grpc::Channel> ConnectToWorker(const Address& address,
                                               const Credentials& credentials = {},
                                               const std::string& host = "",
                                               Traffic traffic = Traffic::kCalls);

// Turns off Abseil's deadlock detection, which Debian's build leaves on. It would record the order
// of all of gRPC's locks, behind one global lock.
void SkipDeadlockDetection();

// Tunes the process's malloc for receiving KV.
void KeepFreedReadBuffers();

}  // namespace kvrelay
