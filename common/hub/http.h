#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "common/hub/hub.h"

namespace kvrelay::hub {

struct HttpResponse {
  // Returns an empty string if the header is absent. `name` is in lower case.
  std::string Header(const std::string& name) const;
  bool IsSuccess() const { return status / 100 == 2; }

  int status = 0;
  std::map<std::string, std::string> headers;
  // The absolute URL that a redirect points to, or empty.
  std::string redirect;
};

// Takes the next bytes of a successful response. A failure ends the request with that status.
using BodySink = std::function<absl::Status(const HttpResponse&, std::string_view bytes)>;

// Makes single requests over reused connections. Retries and redirects are left to the caller. The
// token is sent only to URLs on the hub's endpoint. Network failures are kUnavailable. Not
// thread-safe.
class HttpClient {
 public:
  explicit HttpClient(HubOptions options);

  absl::StatusOr<HttpResponse> Head(const std::string& url);
  // Asks for the bytes from `offset` on.
  absl::StatusOr<HttpResponse> Get(const std::string& url, int64_t offset, const BodySink& sink);

 private:
  absl::StatusOr<HttpResponse> Send(const std::string& url, int64_t offset, const BodySink* sink);

  HubOptions options_;
  std::unique_ptr<void, void (*)(void*)> curl_;
};

// Returns "scheme://host:port", or an empty string if `url` is not an HTTP or HTTPS URL.
std::string OriginOf(const std::string& url);

// Percent-encodes one component of a path.
std::string EscapeUrl(const std::string& text);

}  // namespace kvrelay::hub
