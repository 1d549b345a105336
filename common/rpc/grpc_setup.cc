#include "common/rpc/grpc_setup.h"

#include <absl/synchronization/mutex.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <malloc.h>

#include <chrono>
#include <mutex>

#include "common/base/status.h"
#include "grpc/health/v1/health.pb.h"

namespace kvrelay {
namespace {

constexpr int kReadBytes = 1 << 20;
constexpr int kKeepaliveMillis = 10'000;
constexpr std::chrono::seconds kShutdownGrace(1);

// gRPC reads from a socket into blocks that it allocates afresh. By default glibc hands them back
// to the system a few chunks later, so that much of the KV that arrives pays for a page fault.
void KeepFreedReadBuffers() {
#ifdef __GLIBC__
  mallopt(M_TRIM_THRESHOLD, 16 << 20);
  mallopt(M_MMAP_THRESHOLD, 4 << 20);  // setting the other stops this one from adapting
#endif
}

// Debian's Abseil is built to record the order of all of gRPC's locks, behind one global lock.
void SkipDeadlockDetection() {
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
}

}  // namespace

absl::StatusOr<std::unique_ptr<GrpcServer>> GrpcServer::Start(
    const Address& address, const std::vector<NamedService>& services) {
  static std::once_flag once;
  std::call_once(once, [] {
    SkipDeadlockDetection();
    grpc::EnableDefaultHealthCheckService(true);
    // Reflection describes only what is linked in, and gRPC's health service brings no descriptor.
    grpc::health::v1::HealthCheckRequest::descriptor();
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  });

  Address bound = address;
  grpc::ServerBuilder builder;
  builder.AddListeningPort(address.ToString(), grpc::InsecureServerCredentials(), &bound.port);
  for (const NamedService& each : services) builder.RegisterService(&each.service);
  builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
  // By default a second server may bind the same port, and silently gets half of the traffic.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                             kKeepaliveMillis / 2);
  std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (!server) {
    return Error(absl::StatusCode::kUnavailable, "cannot listen on ", address.ToString(),
                 ": the port is taken, or the address is not this machine's; change --listen");
  }
  for (const NamedService& each : services) {
    server->GetHealthCheckService()->SetServingStatus(each.name, true);
  }
  return std::unique_ptr<GrpcServer>(new GrpcServer(std::move(server), std::move(bound)));
}

GrpcServer::GrpcServer(std::unique_ptr<grpc::Server> server, Address address)
    : server_(std::move(server)), address_(std::move(address)) {}

GrpcServer::~GrpcServer() {
  server_->GetHealthCheckService()->Shutdown();
  server_->Shutdown(std::chrono::system_clock::now() + kShutdownGrace);
}

std::shared_ptr<grpc::Channel> ConnectToWorker(const Address& address) {
  static std::once_flag once;
  std::call_once(once, [] {
    KeepFreedReadBuffers();
    SkipDeadlockDetection();
  });

  // HTTP/2's frame size and windows are left to gRPC, which grows them to suit the link.
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  arguments.SetInt(GRPC_ARG_TCP_MIN_READ_CHUNK_SIZE, kReadBytes);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 800);
  // Pings find a connection whose peer has vanished, so that later calls get a new one.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMillis);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kKeepaliveMillis);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // A proxy in the environment is meant for the hub.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  auto channel = grpc::CreateCustomChannel("dns:///" + address.ToString(),
                                           grpc::InsecureChannelCredentials(), arguments);
  channel->GetState(/*try_to_connect=*/true);
  return channel;
}

}  // namespace kvrelay
