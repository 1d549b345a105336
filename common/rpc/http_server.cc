#include "common/rpc/http_server.h"

// Boost 1.74's Asio uses std::exchange without including its header.
#include <utility>

#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/core/tcp_stream.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>
#include <boost/beast/http/write.hpp>
#include <chrono>
#include <thread>

#include "common/base/status.h"

namespace kvrelay {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::ip::tcp;
using boost::system::error_code;

// Longer than the pools of common proxies keep a connection, so that they close it first.
constexpr std::chrono::seconds kIdleTimeout(120);
constexpr std::chrono::milliseconds kAcceptRetryDelay(100);

// Lives for as long as it has an operation pending.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(tcp::socket socket, const HttpServer::Handler& handler)
      : stream_(std::move(socket)), handler_(handler) {}

  void Read() {
    request_ = {};
    stream_.expires_after(kIdleTimeout);
    http::async_read(stream_, buffer_, request_, [self = shared_from_this()](error_code e, size_t) {
      if (!e) self->Reply();
    });
  }

 private:
  void Reply() {
    const bool is_head = request_.method() == http::verb::head;
    const std::string_view target(request_.target().data(), request_.target().size());
    HttpResponse reply = is_head || request_.method() == http::verb::get
                             ? handler_(target.substr(0, target.find('?')))
                             : HttpResponse{405, "only GET and HEAD are served\n"};
    response_ = {static_cast<http::status>(reply.status), request_.version()};
    response_.set(http::field::content_type, reply.content_type);
    response_.content_length(reply.body.size());
    response_.keep_alive(request_.keep_alive());
    if (!is_head) response_.body() = std::move(reply.body);
    http::async_write(stream_, response_, [self = shared_from_this()](error_code e, size_t) {
      if (!e && self->response_.keep_alive()) self->Read();
    });
  }

  boost::beast::tcp_stream stream_;
  const HttpServer::Handler& handler_;
  boost::beast::flat_buffer buffer_;
  http::request<http::string_body> request_;
  http::response<http::string_body> response_;
};

class BeastServer final : public HttpServer {
 public:
  // Throws if it cannot listen.
  BeastServer(const Address& address, Handler handler)
      : handler_(std::move(handler)),
        acceptor_(io_, *tcp::resolver(io_).resolve(address.host, Cat(address.port)).begin()),
        address_{address.host, acceptor_.local_endpoint().port()} {
    Accept();
    thread_ = std::jthread([this] { io_.run(); });
  }

  ~BeastServer() override { io_.stop(); }

  const Address& address() const override { return address_; }

 private:
  void Accept() {
    acceptor_.async_accept([this](error_code error, tcp::socket socket) {
      if (error) {  // out of descriptors, most likely
        retry_timer_.expires_after(kAcceptRetryDelay);
        return retry_timer_.async_wait([this](error_code) { Accept(); });
      }
      std::make_shared<Connection>(std::move(socket), handler_)->Read();
      Accept();
    });
  }

  const Handler handler_;
  asio::io_context io_{1};
  tcp::acceptor acceptor_;
  asio::steady_timer retry_timer_{io_};
  const Address address_;
  std::jthread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(const Address& address,
                                                              Handler handler) {
  try {
    return std::make_unique<BeastServer>(address, std::move(handler));
  } catch (const boost::system::system_error& error) {
    return Error(absl::StatusCode::kUnavailable, "cannot listen on ", address.ToString(), ": ",
                 error.code().message());
  }
}

}  // namespace kvrelay
