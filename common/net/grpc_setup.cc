#include "common/net/grpc_setup.h"

#include <absl/synchronization/mutex.h>
#include <grpc/grpc.h>
#include <grpcpp/client_context.h>
#include <grpcpp/create_channel.h>
#include <malloc.h>

#include <mutex>

namespace kvrelay {
namespace {

constexpr int kMaxReplyBytes = 64 << 20;
constexpr int kReadBytes = 1 << 20;

std::shared_ptr<grpc::ChannelCredentials> ChannelCredentials(Tls* tls) {
  if (!tls) return grpc::InsecureChannelCredentials();
  const std::shared_ptr<const TlsMaterial> material = tls->Get();
  return grpc::SslCredentials({material->ca, material->key, material->cert});
}

}  // namespace

void SkipDeadlockDetection() {
  static std::once_flag once;
  std::call_once(once, absl::SetMutexDeadlockDetectionMode, absl::OnDeadlockCycle::kIgnore);
}

// gRPC reads from a socket into blocks that it allocates afresh. By default glibc hands them back
// to the system a few chunks later, so that much of the KV that arrives pays for a page fault.
void KeepFreedReadBuffers() {
#ifdef __GLIBC__
  mallopt(M_TRIM_THRESHOLD, 16 << 20);
  mallopt(M_MMAP_THRESHOLD, 4 << 20);  // Setting the trim threshold stops this one from adapting.
#endif
}

void Credentials::Present(grpc::ClientContext& context) const {
  if (key) context.AddMetadata("authorization", "Bearer " + key());
}

std::shared_ptr<grpc::Channel> ConnectToWorker(const Address& address,
                                               const Credentials& credentials,
                                               const std::string& host, Traffic traffic) {
  SkipDeadlockDetection();

  // HTTP/2's frame size and windows are left to gRPC, which grows them to suit the link.
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(kMaxReplyBytes);
  arguments.SetInt(GRPC_ARG_TCP_MIN_READ_CHUNK_SIZE, kReadBytes);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 800);
  // Pings find a connection whose peer has vanished, even in a call that has long been silent.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMillis);
  const int ping_timeout_millis = kKeepaliveMillis * (traffic == Traffic::kFiles ? 30 : 1);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, ping_timeout_millis);
  // Later gRPC releases read this one.
  arguments.SetInt("grpc.http2.ping_timeout_ms", ping_timeout_millis);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  // Otherwise a new channel inherits the back-off of an earlier one that was refused.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // We retry calls ourselves. gRPC 1.51's retry code aborts on a reply that ends without a status.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  // A proxy in the environment is meant for downloads from the hub, not for workers.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  const std::string& name = credentials.peer_name.empty() ? host : credentials.peer_name;
  if (!name.empty() && name != address.host) {
    arguments.SetString(GRPC_ARG_DEFAULT_AUTHORITY, Address{name, address.port}.ToString());
    if (credentials.tls) arguments.SetSslTargetNameOverride(name);
  }
  auto channel = grpc::CreateCustomChannel("dns:///" + address.ToString(),
                                           ChannelCredentials(credentials.tls.get()), arguments);
  channel->GetState(/*try_to_connect=*/true);
  return channel;
}

}  // namespace kvrelay
