// For the HTTP server alone: Asio is heavy to compile.
#pragma once

// Boost 1.74's Asio uses std::exchange without including its header.
#include <utility>

#include <atomic>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <list>
#include <set>

#include "common/server/http_server.h"

namespace kvrelay {

// One client's connection, which takes one request at a time. It lives for as long as it has an
// operation pending or an exchange open, and only the server's thread touches it.
class HttpConnection {
 public:
  // What a server has in common with its connections.
  struct Shared {
    const HttpServer::Handler handler;
    const HttpOptions options;
    std::atomic<int> num_answering = 0;
    std::atomic<bool> keeps_alive = true;

    // For the server's thread.
    size_t num_connections = 0;
    std::set<HttpConnection*> kept;      // those that have been promised to stay
    std::list<HttpConnection*> waiting;  // those without a whole request, the longest waiting first
  };

  static void Start(boost::asio::ip::tcp::socket socket, boost::asio::io_context& io,
                    Shared& server);

  // Closes it as soon as it is between two requests.
  virtual void CloseWhenIdle() = 0;
  // Closes it now.
  virtual void Abort() = 0;

 protected:
  ~HttpConnection() = default;
};

}  // namespace kvrelay
