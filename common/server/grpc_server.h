#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <string>
#include <vector>

#include "common/net/address.h"
#include "common/net/tls.h"

namespace grpc {
class CallbackGenericService;
class Server;
class ServerCredentials;
class Service;
}  // namespace grpc

namespace kvrelay {

class Listener;

struct NamedService {
  grpc::Service& service;
  std::string name;  // What health checks call the service.
};

// Reserves the port of a gRPC server. As in gRPC, 0.0.0.0 and [::] both mean every address.
absl::StatusOr<std::shared_ptr<Listener>> BindGrpcPort(const Address& address);

// Serves `services`, with health and reflection, until it is destroyed.
class GrpcServer {
 public:
  // Starts serving the listener's new connections, taking over from any server that was started on
  // it earlier. The services must outlive the server. `tls` may be null. If `refusal` is an error,
  // health checks fail, and calls to any other service end with it.
  static absl::StatusOr<std::unique_ptr<GrpcServer>> Start(
      std::shared_ptr<Listener> listener, const std::vector<NamedService>& services,
      std::shared_ptr<Tls> tls = nullptr, const absl::Status& refusal = absl::OkStatus());
  // Gives open calls a moment to end, cancels the rest, and waits for their handlers.
  ~GrpcServer();

  // The address that it listens on, with the port that was picked if 0 was asked for.
  const Address& address() const;
  // Whether a new connection would be turned away.
  bool IsFull() const;

  // Sets what health checks answer, for every service.
  void SetServing(bool is_serving) const;

 private:
  GrpcServer();

  std::shared_ptr<grpc::ServerCredentials> credentials_;
  std::unique_ptr<grpc::CallbackGenericService> refuser_;
  std::unique_ptr<grpc::Server> server_;
  std::shared_ptr<Listener> listener_;
};

}  // namespace kvrelay
