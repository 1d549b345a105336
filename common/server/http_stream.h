// Private to the HTTP server, because Asio is slow to compile.
#pragma once

// Boost 1.74's Asio uses std::exchange without including its header.
#include <utility>

#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/ssl/stream.hpp>
#include <boost/beast/core/tcp_stream.hpp>
#include <functional>
#include <memory>
#include <optional>

namespace kvrelay {

// A connection with TLS or without, as one of Asio's asynchronous streams.
class HttpStream {
 public:
  using executor_type =
      boost::beast::tcp_stream::executor_type;  // NOLINT(readability-identifier-naming)
  using Done = std::function<void(boost::system::error_code)>;

  // With a null `context`, the stream has no TLS.
  HttpStream(boost::asio::ip::tcp::socket socket, SSL_CTX* context) : tcp_(std::move(socket)) {
    if (!context) return;
    SSL_CTX_up_ref(context);
    boost::asio::ssl::context adopted(context);
    tls_.emplace(tcp_, adopted);
  }

  // The underlying stream. Its deadline applies to all operations.
  boost::beast::tcp_stream& tcp() { return tcp_; }

  // Start and end the TLS session. Without TLS, `done` runs at once.
  void Handshake(const Done& done) {
    tls_ ? tls_->async_handshake(boost::asio::ssl::stream_base::server, done) : done({});
  }
  void ShutDownTls(const Done& done) { tls_ ? tls_->async_shutdown(done) : done({}); }

  // NOLINTBEGIN(readability-identifier-naming)
  executor_type get_executor() { return tcp_.get_executor(); }

  template <typename Buffers, typename Handler>
  void async_read_some(const Buffers& buffers, Handler&& handler) {
    const boost::asio::mutable_buffer first = *boost::asio::buffer_sequence_begin(buffers);
    tls_ ? tls_->async_read_some(first, Erase(std::forward<Handler>(handler)))
         : tcp_.async_read_some(first, Erase(std::forward<Handler>(handler)));
  }

  template <typename Buffers, typename Handler>
  void async_write_some(const Buffers& buffers, Handler&& handler) {
    const boost::asio::const_buffer first = *boost::asio::buffer_sequence_begin(buffers);
    tls_ ? tls_->async_write_some(first, Erase(std::forward<Handler>(handler)))
         : tcp_.async_write_some(first, Erase(std::forward<Handler>(handler)));
  }
  // NOLINTEND(readability-identifier-naming)

 private:
  // Gives all handlers one type, so that Asio's TLS operations are instantiated only once.
  template <typename Handler>
  static std::function<void(boost::system::error_code, size_t)> Erase(Handler handler) {
    return [held = std::make_shared<Handler>(std::move(handler))](
               boost::system::error_code error, size_t size) { (*held)(error, size); };
  }

  boost::beast::tcp_stream tcp_;
  std::optional<boost::asio::ssl::stream<boost::beast::tcp_stream&>> tls_;
};

}  // namespace kvrelay
