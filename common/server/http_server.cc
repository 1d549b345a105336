#include "common/server/http_server.h"

// Boost 1.74's Asio uses std::exchange without including its header.
#include <utility>

#include <unistd.h>

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/post.hpp>
#include <chrono>
#include <thread>

#include "common/base/status.h"
#include "common/server/http_connection.h"
#include "common/server/listener.h"

namespace kvrelay {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;

constexpr std::chrono::seconds kShutdownGrace(1);

class AsioServer final : public HttpServer {
 public:
  AsioServer(std::unique_ptr<Listener> listener, Handler handler, HttpOptions options)
      : shared_{std::move(handler), std::move(options)},
        listener_(std::move(listener)),
        thread_([this] { io_.run(); }) {}

  ~AsioServer() override {
    for (const TimePoint end = Clock::now() + kShutdownGrace;
         shared_.num_answering > 0 && Clock::now() < end;) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    io_.stop();
  }

  void StopKeepingAlive() override { shared_.keeps_alive = false; }
  void CloseKeptConnections() override {
    StopKeepingAlive();
    asio::post(io_, [this] {
      for (HttpConnection* connection : shared_.kept) connection->CloseWhenIdle();
    });
  }
  bool IsFull() const override { return listener_->IsFull(); }
  const Address& address() const override { return listener_->address(); }

  absl::Status Accept() {
    return listener_->Accept([this](int descriptor, int /*listening_socket*/) {
      tcp::socket socket(io_);
      boost::system::error_code error;
      // The family matters only for reading the address.
      socket.assign(tcp::v6(), descriptor, error);
      if (error) return void(close(descriptor));
      asio::post(io_, [this, socket = std::move(socket)]() mutable { Serve(std::move(socket)); });
    });
  }

 private:
  void Serve(tcp::socket socket) {
    // Near the listener's limit, the oldest idle connection makes room, so that none is turned
    // away.
    if (shared_.num_connections >= listener_->max_connections() * 7 / 8 && !shared_.waiting.empty())
      shared_.waiting.front()->Abort();
    HttpConnection::Start(std::move(socket), io_, shared_);
  }

  HttpConnection::Shared shared_;
  asio::io_context io_{1};
  const asio::executor_work_guard<asio::io_context::executor_type> work_{io_.get_executor()};
  const std::unique_ptr<Listener> listener_;
  std::jthread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(const Address& address,
                                                              Handler handler,
                                                              HttpOptions options) {
  KVRELAY_ASSIGN_OR_RETURN(
      std::unique_ptr<Listener> listener,
      Listener::Bind(address, {options.descriptor_share, options.idle_timeout}));
  auto server =
      std::make_unique<AsioServer>(std::move(listener), std::move(handler), std::move(options));
  KVRELAY_RETURN_IF_ERROR(server->Accept());
  return server;
}

}  // namespace kvrelay
