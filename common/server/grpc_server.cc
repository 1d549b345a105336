#include "common/server/grpc_server.h"

#include <grpc/grpc.h>
#include <grpc/grpc_security.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/version_info.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <chrono>
#include <mutex>
#include <tuple>
#include <utility>

#include "common/base/status.h"
#include "common/net/grpc_setup.h"
#include "common/server/listener.h"
#include "grpc/health/v1/health.pb.h"

namespace kvrelay {
namespace {

// A server waits longer for pings than a client does, since a client's process may be paused in a
// debugger or by Ctrl-Z.
constexpr int kServerKeepaliveMillis = 6 * kKeepaliveMillis;
constexpr std::chrono::seconds kGraceForOpenCalls(1);

// Gives each handshake the latest certificates. Only gRPC's C API has a hook for that.
class ReloadingCredentials final : public grpc::ServerCredentials {
 public:
#if GRPC_CPP_VERSION_MAJOR == 1 && GRPC_CPP_VERSION_MINOR < 63
  explicit ReloadingCredentials(std::shared_ptr<Tls> tls) : tls_(std::move(tls)) {}
#else
  // The base's own credentials serve only its AddPortToServer(), which this class replaces.
  explicit ReloadingCredentials(std::shared_ptr<Tls> tls)
      : grpc::ServerCredentials(nullptr), tls_(std::move(tls)) {}
#endif

  void SetAuthMetadataProcessor(const std::shared_ptr<grpc::AuthMetadataProcessor>&) override {}

 private:
  int AddPortToServer(const std::string& address, grpc_server* server) override {
    const auto demand = tls_->Get()->ca.empty()
                            ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
                            : GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY;
    grpc_server_credentials* const credentials = grpc_ssl_server_credentials_create_with_options(
        grpc_ssl_server_credentials_create_options_using_config_fetcher(demand, Fetch, this));
    const int port = grpc_server_add_http2_port(server, address.c_str(), credentials);
    grpc_server_credentials_release(credentials);
    return port;
  }

  static grpc_ssl_certificate_config_reload_status Fetch(
      void* credentials, grpc_ssl_server_certificate_config** config) {
    auto& self = *static_cast<ReloadingCredentials*>(credentials);
    const std::lock_guard lock(self.mutex_);
    const std::shared_ptr<const TlsMaterial> latest = self.tls_->Get();
    if (std::exchange(self.in_use_, latest) == latest)
      return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_UNCHANGED;
    const grpc_ssl_pem_key_cert_pair identity{latest->key.c_str(), latest->cert.c_str()};
    // gRPC insists on roots even where it asks for no certificate.
    const std::string& roots = latest->ca.empty() ? latest->cert : latest->ca;
    *config = grpc_ssl_server_certificate_config_create(roots.c_str(), &identity, 1);
    return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_NEW;
  }

  const std::shared_ptr<Tls> tls_;
  std::mutex mutex_;
  std::shared_ptr<const TlsMaterial> in_use_;
};

// Ends every call of a service that the server lacks with one status.
class Refuser final : public grpc::CallbackGenericService {
 public:
  explicit Refuser(const absl::Status& refusal)
      : refusal_(static_cast<grpc::StatusCode>(refusal.code()), MessageOf(refusal)) {}

 private:
  grpc::ServerGenericBidiReactor* CreateReactor(grpc::GenericCallbackServerContext*) override {
    struct Call final : grpc::ServerGenericBidiReactor {
      void OnDone() override { delete this; }
    };
    auto* const call = new Call;
    call->Finish(refusal_);
    return call;
  }

  const grpc::Status refusal_;
};

void GiveConnection(grpc::experimental::ExternalConnectionAcceptor& acceptor, int descriptor,
                    int listening_socket) {
  // gRPC sets this timeout only on sockets that it accepts itself. Pings alone would not notice a
  // dead peer while unsent data is ahead of them.
  setsockopt(descriptor, IPPROTO_TCP, TCP_USER_TIMEOUT, &kServerKeepaliveMillis,
             sizeof kServerKeepaliveMillis);
  grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters connection;
  connection.fd = descriptor;
  connection.listener_fd = listening_socket;  // Recent gRPC releases require it.
  acceptor.HandleNewConnection(&connection);
}

}  // namespace

absl::StatusOr<std::shared_ptr<Listener>> BindGrpcPort(const Address& address) {
  return Listener::Bind(address,
                        {.takes_every_address = address.host == "0.0.0.0" || address.host == "::"});
}

absl::StatusOr<std::unique_ptr<GrpcServer>> GrpcServer::Start(
    std::shared_ptr<Listener> listener, const std::vector<NamedService>& services,
    std::shared_ptr<Tls> tls, const absl::Status& refusal) {
  static std::once_flag once;
  std::call_once(once, [] {
    SkipDeadlockDetection();
    grpc::EnableDefaultHealthCheckService(true);
    // Reflection describes only what is linked in, and gRPC's health service brings no descriptor.
    std::ignore = grpc::health::v1::HealthCheckRequest::descriptor();
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  });

  std::unique_ptr<GrpcServer> self(new GrpcServer);
  self->credentials_ = tls ? std::make_shared<ReloadingCredentials>(std::move(tls))
                           : grpc::InsecureServerCredentials();
  grpc::ServerBuilder builder;
  const std::shared_ptr acceptor = builder.experimental().AddExternalConnectionAcceptor(
      grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD, self->credentials_);
  for (const NamedService& each : services) builder.RegisterService(&each.service);
  if (!refusal.ok()) {
    self->refuser_ = std::make_unique<Refuser>(refusal);
    builder.RegisterCallbackGenericService(self->refuser_.get());
  }
  builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                             kKeepaliveMillis / 2);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, kServerKeepaliveMillis);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kServerKeepaliveMillis);
  // Idle connections are closed, but only after a proxy such as Envoy has closed its own (an hour).
  constexpr int kMaxIdleMillis = 65 * 60 * 1000;
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, kMaxIdleMillis);
  self->server_ = builder.BuildAndStart();
  if (!self->server_) return absl::InternalError("cannot start the gRPC server");
  for (const NamedService& each : services)
    self->server_->GetHealthCheckService()->SetServingStatus(each.name, true);
  self->SetServing(refusal.ok());
  self->listener_ = std::move(listener);
  KVRELAY_RETURN_IF_ERROR(self->listener_->Accept(
      [acceptor](int descriptor, int socket) { GiveConnection(*acceptor, descriptor, socket); }));
  return self;
}

GrpcServer::GrpcServer() = default;

GrpcServer::~GrpcServer() {
  listener_.reset();  // This closes the port, unless a later server has taken it over.
  if (!server_) return;
  server_->GetHealthCheckService()->Shutdown();
  server_->Shutdown(std::chrono::system_clock::now() + kGraceForOpenCalls);
}

const Address& GrpcServer::address() const { return listener_->address(); }

bool GrpcServer::IsFull() const { return listener_->IsFull(); }

void GrpcServer::SetServing(bool is_serving) const {
  server_->GetHealthCheckService()->SetServingStatus(is_serving);
}

}  // namespace kvrelay
