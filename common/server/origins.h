// Which web pages may call a worker.
//
// A browser lets any page send a simple POST to any address, loopback included, and names the page
// in the Origin header. A page can also point its own DNS name at 127.0.0.1 ("DNS rebinding") and
// then read the answers; the Host header then has that name.
#pragma once

#include <absl/status/status.h>

#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>

namespace kvrelay {

struct HttpRequest;
struct HttpResponse;

// The values of --allow-origin. It starts empty, which allows no page.
class AllowedOrigins {
 public:
  // Takes a comma list of SCHEME://HOST[:PORT], "null" (a local file) or "*" (every page).
  absl::Status Add(const std::string& list);

  // Fails with PERMISSION_DENIED unless `origin` is allowed or empty. Only web pages send an
  // origin.
  absl::Status CheckOrigin(std::string_view origin) const;
  // The same check for an HTTP request, which may also come from the worker's own page. If the page
  // is at a DNS name, TLS or a valid key must show that the name has not been rebound.
  absl::Status CheckOrigin(const HttpRequest& request, bool has_tls, bool has_key) const;
  // Fails with PERMISSION_DENIED if the request's Host is a name that a stranger could point at
  // this machine: any but localhost, `own_host` and the hosts of the allowed origins.
  absl::Status CheckHost(const HttpRequest& request, std::string_view own_host) const;

  // The CORS headers that let an allowed page read any answer to `request`.
  std::map<std::string, std::string> CorsHeaders(const HttpRequest& request) const;

 private:
  bool allows_all_ = false;
  std::set<std::string> origins_;
  std::set<std::string> hosts_;
};

// The answer to a CORS preflight from an allowed page, or nullopt if `request` is no preflight.
std::optional<HttpResponse> AnswerPreflight(const HttpRequest& request);

}  // namespace kvrelay
