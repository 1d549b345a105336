#pragma once

#include <absl/status/statusor.h>

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "common/rpc/address.h"

namespace kvrelay {

struct HttpResponse {
  int status = 200;
  std::string body;
  std::string content_type = "text/plain; charset=utf-8";
};

// An asynchronous HTTP/1.1 server for GET and HEAD, on one thread of its own.
class HttpServer {
 public:
  // Gets the path without its query. Runs on the server's thread, so it must not block.
  using Handler = std::function<HttpResponse(std::string_view path)>;

  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(const Address& address, Handler handler);

  // Closes every connection.
  virtual ~HttpServer() = default;

  // With the port that was picked, if 0 was asked for.
  virtual const Address& address() const = 0;
};

}  // namespace kvrelay
