// Servers and channels, with the settings that the two ends must agree on.
#pragma once

#include <absl/status/statusor.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "common/net/address.h"
#include "common/net/tls.h"

namespace grpc {
class CallbackGenericService;
class Channel;
class ClientContext;
class Server;
class ServerCredentials;
class Service;
}  // namespace grpc

namespace kvrelay {

class Listener;

// The largest message that a worker takes.
inline constexpr int kMaxMessageBytes = 16 << 20;

// The metadata that names a change, so that a session can tell a retry from another change.
inline constexpr char kIdempotencyKey[] = "idempotency-key";
// The trailer with a retry hint, which gRPC's own retry policies heed too.
inline constexpr char kRetryTrailer[] = "grpc-retry-pushback-ms";
// The trailer with a random id of the worker's process. It tells a client whether two of its
// connections through a balancer have reached the same worker.
inline constexpr char kWorkerIdTrailer[] = "kvrelay-worker-id";

struct NamedService {
  grpc::Service& service;
  std::string name;  // for health checks
};

// Reserves the port of a gRPC server. As in gRPC, 0.0.0.0 and [::] both mean every address.
absl::StatusOr<std::shared_ptr<Listener>> BindGrpcPort(const Address& address);

// Serves `services`, with health and reflection, until it is destroyed.
class GrpcServer {
 public:
  // Takes the listener's new connections, also from a server that was started on it earlier. The
  // services must outlive the server. `tls` may be null. With a `refusal`, health checks fail, and
  // calls of any other service get that status.
  static absl::StatusOr<std::unique_ptr<GrpcServer>> Start(
      std::shared_ptr<Listener> listener, const std::vector<NamedService>& services,
      std::shared_ptr<Tls> tls = nullptr, const absl::Status& refusal = absl::OkStatus());
  // Gives open calls a moment to end, cancels the rest, and waits for their handlers.
  ~GrpcServer();

  // With the port that was picked, if 0 was asked for.
  const Address& address() const;
  // Whether a new connection would be turned away.
  bool IsFull() const;

  // What health checks answer, for every service.
  void SetServing(bool is_serving) const;

 private:
  GrpcServer();

  std::shared_ptr<grpc::ServerCredentials> credentials_;
  std::unique_ptr<grpc::CallbackGenericService> refuser_;
  std::unique_ptr<grpc::Server> server_;
  std::shared_ptr<Listener> listener_;
};

// How a caller proves who it is, and checks whom it has reached. By default it does neither.
struct Credentials {
  std::shared_ptr<Tls> tls;  // without a `ca`, the system's certificates are trusted
  std::string peer_name;     // in the other side's certificate, if it is not the host's
  std::function<std::string()> key;

  // Adds the key to a call.
  void Present(grpc::ClientContext& context) const;
};

// What a channel carries. On a slow link, the answer to a ping waits behind megabytes of a file, so
// a channel for files is much slower to give its worker up.
enum class Traffic { kCalls, kFiles };

// A channel to `address`, which is one of those of `host`. It starts to connect at once, and keeps
// trying when it has no link, with the certificates that it started with.
std::shared_ptr<grpc::Channel> ConnectToWorker(const Address& address,
                                               const Credentials& credentials = {},
                                               const std::string& host = "",
                                               Traffic traffic = Traffic::kCalls);

// Tunes the process's malloc for receiving KV.
void KeepFreedReadBuffers();

}  // namespace kvrelay
