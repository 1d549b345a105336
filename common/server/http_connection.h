// Private to the HTTP server, because Asio is slow to compile.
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

// One client's connection, which handles one request at a time. It lives for as long as it has an
// operation pending or an exchange open, and only the server's thread touches it.
class HttpConnection {
 public:
  // The state that a server shares with its connections.
  struct Shared {
    const HttpServer::Handler handler;
    const HttpOptions options;
    std::atomic<int> num_answering = 0;
    std::atomic<bool> keeps_alive = true;

    // Only the server's thread uses the members below.
    size_t num_connections = 0;
    std::set<HttpConnection*> kept;      // Connections that have answered with keep-alive.
    std::list<HttpConnection*> waiting;  // Connections without a whole request, oldest first.
  };

  static void Start(boost::asio::ip::tcp::socket socket, boost::asio::io_context& io,
                    Shared& server);

  // Closes the connection as soon as it is between two requests.
  virtual void CloseWhenIdle() = 0;
  // Closes the connection now.
  virtual void Abort() = 0;

 protected:
  ~HttpConnection() = default;
};

}  // namespace kvrelay
