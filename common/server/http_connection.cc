#include "common/server/http_connection.h"

#include <absl/strings/ascii.h>
#include <poll.h>

#include <algorithm>
#include <boost/asio/dispatch.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/write.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>
#include <chrono>
#include <optional>

#include "common/base/clock.h"
#include "common/base/status.h"
#include "common/base/units.h"
#include "common/server/http_errors.h"
#include "common/server/http_output.h"
#include "common/server/http_stream.h"
#include "common/server/url.h"

namespace kvrelay {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::ip::tcp;
using boost::system::error_code;

constexpr std::chrono::milliseconds kWatchPeriod(100);
constexpr std::chrono::seconds kLingerTime(2);
// How long a request may take to arrive once it has begun, and how long a client may go without
// reading from an answer.
constexpr std::chrono::seconds kStallTimeout(120);
constexpr size_t kFirstReadBytes = 512;
constexpr size_t kMaxHeaderBytes = 64 << 10;
constexpr size_t kMaxBacklogBytes = 64 << 20;

std::string TextOf(boost::beast::string_view view) { return {view.data(), view.size()}; }

// Fills in everything but the body. The headers are filled in even if the target or the host is
// invalid.
absl::Status ReadHead(const http::request_header<>& head, HttpRequest& request) {
  request.method = head.method() == http::verb::head ? "GET" : TextOf(head.method_string());
  for (const auto& field : head)
    request.headers[absl::AsciiStrToLower(TextOf(field.name_string()))] = TextOf(field.value());
  if (head.count(http::field::host) > 1) return InvalidArgument("there is more than one Host");
  KVRELAY_ASSIGN_OR_RETURN(RequestTarget target, ParseRequestTarget(TextOf(head.target())));
  request.path = std::move(target.path);
  request.query = std::move(target.query);
  if (!target.authority.empty()) request.headers["host"] = std::move(target.authority);
  return absl::OkStatus();
}

class Connection final : public HttpConnection, public std::enable_shared_from_this<Connection> {
 public:
  Connection(tcp::socket socket, asio::io_context& io, Shared& server)
      : stream_(std::move(socket), server.options.tls ? server.options.tls().get() : nullptr),
        executor_(io.get_executor()),
        server_(server),
        watch_timer_(io),
        task_timer_(io),
        sent_(io, asio::steady_timer::time_point::max()) {
    ++server_.num_connections;
  }

  ~Connection() {
    --server_.num_connections;
    server_.kept.erase(this);
    StopWaiting();
  }

  void CloseWhenIdle() override {
    if (std::exchange(keeps_alive_, false) && !is_open_ && !parser_) Abort();
  }

  void Handshake() {
    StartWaiting(stall_timeout());
    stream_.Handshake([self = shared_from_this()](error_code error) {
      if (!error) self->AwaitRequest();
    });
  }

  void Reply(HttpResponse response) {
    if (response.status != 204) response.headers["Content-Length"] = Cat(response.body.size());
    is_chunked_ = false;
    SendHead(response);
    if (!is_head_) output_.Append(std::move(response.body));
    End();
  }

  void Begin(HttpResponse response) {
    if (is_chunked_) response.headers["Transfer-Encoding"] = "chunked";
    keeps_alive_ &= is_chunked_;
    SendHead(response);
    Write(std::move(response.body));
  }

  void Write(std::string bytes) {
    if (output_.num_waiting_bytes() > kMaxBacklogBytes) Abort();
    const bool is_chunk = is_chunked_ && !bytes.empty();
    if (is_chunk) output_.Append(Cat(absl::Hex(bytes.size()), "\r\n"));
    output_.Append(std::move(bytes));
    if (is_chunk) output_.Append("\r\n");
    Flush();
  }

  void End() {
    if (is_chunked_) output_.Append("0\r\n\r\n");
    has_ended_ = true;
    task_timer_.cancel();
    Flush();
  }

  // `hung_up` identifies the exchange that asks, so that a late request cannot affect the next one.
  void RunAfter(const std::stop_token& hung_up, Duration delay, absl::AnyInvocable<void()> task) {
    if (has_ended_ || hung_up != hung_up_.get_token()) return;
    task_timer_.expires_after(delay);
    task_timer_.async_wait([self = shared_from_this(), number = ++num_tasks_,
                            task = std::move(task)](error_code cancelled) mutable {
      if (!cancelled && !self->has_ended_ && number == self->num_tasks_) task();
    });
  }

  void RunWhenSent(absl::AnyInvocable<void()> task) {
    sent_.async_wait(
        [self = shared_from_this(), task = std::move(task)](error_code) mutable { task(); });
    if (!is_writing_) sent_.cancel();
  }

  void Abort() override {
    StopWaiting();
    keeps_alive_ = false;
    stream_.tcp().close();
    hung_up_.request_stop();
  }

 private:
  tcp::socket& socket() { return stream_.tcp().socket(); }

  Duration stall_timeout() const {
    return std::min<Duration>(kStallTimeout, server_.options.idle_timeout);
  }

  void StartWaiting(Duration timeout) {
    StopWaiting();
    place_ = server_.waiting.insert(server_.waiting.end(), this);
    stream_.tcp().expires_after(timeout);
  }

  void StopWaiting() {
    if (place_) server_.waiting.erase(*std::exchange(place_, std::nullopt));
  }

  void AwaitRequest() {
    parser_.reset();
    if (buffer_.size() > 0) return ReadRequest();
    StartWaiting(server_.options.idle_timeout);
    stream_.async_read_some(buffer_.prepare(kFirstReadBytes),
                            [self = shared_from_this()](error_code error, size_t size) {
                              self->buffer_.commit(size);
                              if (!error) self->ReadRequest();
                            });
  }

  void ReadRequest() {
    parser_.emplace();
    parser_->header_limit(kMaxHeaderBytes);
    parser_->body_limit(HttpServer::kMaxBodyBytes);
    StartWaiting(stall_timeout());
    http::async_read_header(stream_, buffer_, *parser_,
                            [self = shared_from_this()](error_code error, size_t) {
                              error ? self->Refuse(error) : self->Continue();
                            });
  }

  void Continue() {
    if (!boost::beast::iequals(parser_->get()[http::field::expect], "100-continue"))
      return ReadBody();
    asio::async_write(stream_, asio::buffer(std::string_view("HTTP/1.1 100 Continue\r\n\r\n")),
                      [self = shared_from_this()](error_code error, size_t) {
                        if (!error) self->ReadBody();
                      });
  }

  void ReadBody() {
    http::async_read(stream_, buffer_, *parser_,
                     [self = shared_from_this()](error_code error, size_t) {
                       error ? self->Refuse(error) : self->Dispatch();
                     });
  }

  void Refuse(error_code error) {
    if (error.category() != error_code(http::error::bad_method).category() ||
        error == http::error::end_of_stream)
      return;
    HttpRequest request;
    ReadHead(parser_->get(), request).IgnoreError();
    BeginExchange(request, /*keeps_alive=*/false);
    if (error != http::error::body_limit) {
      return Fail(request, 400, Cat("not valid HTTP: ", error.message()));
    }
    Fail(request, 413, Cat("a body may have at most ", FormatBytes(HttpServer::kMaxBodyBytes)));
  }

  void Fail(const HttpRequest& request, int status, std::string message) {
    Reply(HttpError({status, std::move(message)}, server_.options.error_shape, request));
  }

  void BeginExchange(const HttpRequest& request, bool keeps_alive) {
    StopWaiting();
    ++server_.num_answering;
    ++num_tasks_;
    is_open_ = true;
    has_ended_ = false;
    is_head_ = parser_->get().method() == http::verb::head;
    keeps_alive_ = keeps_alive;
    hung_up_ = {};
    if (server_.options.common_headers) common_headers_ = server_.options.common_headers(request);
  }

  void Dispatch();

  // Polls for the client hanging up, which nothing else would notice while there is nothing to
  // write. It must not read, since the bytes that are waiting may be the next request or part of
  // TLS.
  void WatchForHangUp() {
    socket().async_wait(tcp::socket::wait_read, [self = shared_from_this()](error_code error) {
      if (error || !self->is_open_) return;
      if (pollfd state{self->socket().native_handle(), POLLRDHUP}; poll(&state, 1, 0) > 0) {
        self->keeps_alive_ = false;
        self->hung_up_.request_stop();
        return;
      }
      self->watch_timer_.expires_after(kWatchPeriod);
      self->watch_timer_.async_wait([self](error_code cancelled) {
        if (!cancelled && self->is_open_) self->WatchForHangUp();
      });
    });
  }

  void SendHead(HttpResponse& response) {
    keeps_alive_ &= server_.keeps_alive;
    if (keeps_alive_) server_.kept.insert(this);
    response.headers.merge(common_headers_);
    const auto reason = http::obsolete_reason(http::int_to_status(response.status));
    std::string head = Cat("HTTP/1.1 ", response.status, " ", TextOf(reason),
                           "\r\nContent-Type: ", response.content_type,
                           "\r\nConnection: ", keeps_alive_ ? "keep-alive" : "close", "\r\n");
    for (const auto& [name, value] : response.headers) head += Cat(name, ": ", value, "\r\n");
    output_.Append(head + "\r\n");
  }

  void Flush() {
    if (is_writing_) return;
    if (!socket().is_open()) output_.Clear();
    const std::string_view bytes = output_.Next();
    if (bytes.empty()) {
      sent_.cancel();
      return has_ended_ ? FinishExchange() : void();
    }
    is_writing_ = true;
    stream_.tcp().expires_after(stall_timeout());
    stream_.async_write_some(asio::buffer(bytes),
                             [self = shared_from_this()](error_code error, size_t size) {
                               self->is_writing_ = false;
                               self->output_.Consume(size);
                               if (error) self->Abort();
                               self->Flush();
                             });
  }

  // Ends the exchange.
  void FinishExchange() {
    if (!std::exchange(is_open_, false)) return;
    --server_.num_answering;
    error_code ignored;
    socket().cancel(ignored);
    watch_timer_.cancel();
    if (keeps_alive_) return AwaitRequest();
    stream_.tcp().expires_after(kLingerTime);
    stream_.ShutDownTls([self = shared_from_this()](error_code error) {
      self->socket().shutdown(tcp::socket::shutdown_send, error);
      self->Linger();
    });
  }

  // Closing with bytes unread would reset the connection, and the client could lose the answer.
  void Linger() {
    buffer_.clear();
    stream_.tcp().async_read_some(buffer_.prepare(kMaxHeaderBytes),
                                  [self = shared_from_this()](error_code error, size_t) {
                                    if (!error) self->Linger();
                                  });
  }

  HttpStream stream_;
  const asio::io_context::executor_type executor_;
  Shared& server_;
  std::optional<std::list<HttpConnection*>::iterator> place_;  // Its entry in `server_.waiting`.
  asio::steady_timer watch_timer_;
  asio::steady_timer task_timer_;
  asio::steady_timer sent_;  // Never expires. It is cancelled when all output has been sent.
  int64_t num_tasks_ = 0;    // Numbers the delayed tasks, of which only the latest may run.
  boost::beast::flat_buffer buffer_;
  std::optional<http::request_parser<http::string_body>> parser_;  // Empty between requests.

  bool is_open_ = false;
  bool has_ended_ = false;
  bool is_head_ = false;
  bool is_chunked_ = false;
  bool keeps_alive_ = false;
  bool is_writing_ = false;
  std::stop_source hung_up_;
  HttpHeaders common_headers_;
  HttpOutput output_;
};

class Exchange final : public HttpExchange {
 public:
  Exchange(std::shared_ptr<Connection> connection, asio::io_context::executor_type executor,
           HttpRequest request, std::stop_token hung_up)
      : connection_(std::move(connection)),
        executor_(std::move(executor)),
        request_(std::move(request)),
        hung_up_(std::move(hung_up)) {}
  // The last reference to the connection must be dropped on the server's thread.
  ~Exchange() override {
    asio::dispatch(executor_, [connection = std::move(connection_)] {});
  }

  const HttpRequest& request() const override { return request_; }
  std::stop_token hung_up() const override { return hung_up_; }

  void Reply(HttpResponse response) override { Call(&Connection::Reply, std::move(response)); }
  void Begin(HttpResponse response) override { Call(&Connection::Begin, std::move(response)); }
  void Write(std::string bytes) override { Call(&Connection::Write, std::move(bytes)); }
  void End() override { Call(&Connection::End); }
  void Abort() override {
    Call(&Connection::Abort);
    End();
  }
  void Post(absl::AnyInvocable<void()> task) override { asio::post(executor_, std::move(task)); }
  void PostAfter(Duration delay, absl::AnyInvocable<void()> task) override {
    Call(&Connection::RunAfter, hung_up_, delay, std::move(task));
  }
  void WhenSent(absl::AnyInvocable<void()> task) override {
    Call(&Connection::RunWhenSent, std::move(task));
  }

 private:
  template <typename Method, typename... Arguments>
  void Call(Method method, Arguments... arguments) {
    Post([method, connection = connection_, ... arguments = std::move(arguments)]() mutable {
      (*connection.*method)(std::move(arguments)...);
    });
  }

  std::shared_ptr<Connection> connection_;
  const asio::io_context::executor_type executor_;
  const HttpRequest request_;
  const std::stop_token hung_up_;
};

void Connection::Dispatch() {
  http::request<http::string_body>& message = parser_->get();
  HttpRequest request{.body = std::move(message.body())};
  const absl::Status status = ReadHead(message, request);
  BeginExchange(request, message.keep_alive());
  if (!status.ok()) return Fail(request, 400, Cat("not valid HTTP: ", status.message()));
  is_chunked_ = message.version() >= 11;
  WatchForHangUp();
  server_.handler(std::make_shared<Exchange>(shared_from_this(), executor_, std::move(request),
                                             hung_up_.get_token()));
}

}  // namespace

void HttpConnection::Start(tcp::socket socket, asio::io_context& io, Shared& server) {
  std::make_shared<Connection>(std::move(socket), io, server)->Handshake();
}

}  // namespace kvrelay
