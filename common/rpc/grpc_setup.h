// Servers and channels, with the settings that the two ends must agree on.
#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <string>
#include <vector>

#include "common/rpc/address.h"

namespace grpc {
class Channel;
class Server;
class Service;
}  // namespace grpc

namespace kvrelay {

// The largest message that a worker takes.
inline constexpr int kMaxMessageBytes = 16 << 20;

struct NamedService {
  grpc::Service& service;
  std::string name;  // for health checks
};

// Serves `services`, with health and reflection, until it is destroyed.
class GrpcServer {
 public:
  // Fails if the address is taken. The services must outlive the server.
  static absl::StatusOr<std::unique_ptr<GrpcServer>> Start(
      const Address& address, const std::vector<NamedService>& services);
  // Gives open calls a moment to end, cancels the rest, and waits for their handlers.
  ~GrpcServer();

  // With the port that was picked, if 0 was asked for.
  const Address& address() const { return address_; }

 private:
  GrpcServer(std::unique_ptr<grpc::Server> server, Address address);

  const std::unique_ptr<grpc::Server> server_;
  const Address address_;
};

// A channel to a fellow worker. It starts to connect at once, and keeps trying when it has no link.
// The first call also tunes the process's malloc for receiving KV.
std::shared_ptr<grpc::Channel> ConnectToWorker(const Address& address);

}  // namespace kvrelay
