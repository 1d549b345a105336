#include "common/server/origins.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>
#include <arpa/inet.h>

#include "common/base/status.h"
#include "common/server/http_server.h"
#include "common/server/url.h"

namespace kvrelay {
namespace {

// Whether a browser reaches `host` without asking DNS, so that nobody can rebind it.
bool NeedsNoDns(const std::string& host) {
  in6_addr ignored;
  return host == "localhost" || host.ends_with(".localhost") ||
         inet_pton(AF_INET, host.c_str(), &ignored) == 1 ||
         inet_pton(AF_INET6, host.c_str(), &ignored) == 1;
}

}  // namespace

absl::Status AllowedOrigins::Add(const std::string& list) {
  for (const absl::string_view item : absl::StrSplit(list, ',', absl::SkipWhitespace())) {
    const std::string text(absl::StripAsciiWhitespace(item));
    if (text == "*") {
      allows_all_ = true;
    } else if (text == "null" || text == "file://" || text == "app://.") {
      origins_.insert(text);
    } else if (const std::optional<std::string> origin = NormalOrigin(text)) {
      origins_.insert(*origin);
      hosts_.insert(HostOf(origin->substr(origin->rfind('/') + 1)).value_or(""));
    } else {
      return InvalidArgument("\"", text,
                             "\" is not SCHEME://HOST[:PORT] without a path, such as "
                             "http://localhost:3000, or * for every page");
    }
  }
  return absl::OkStatus();
}

absl::Status AllowedOrigins::CheckOrigin(std::string_view origin) const {
  if (origin.empty() || allows_all_ ||
      origins_.contains(NormalOrigin(origin).value_or(std::string(origin))))
    return absl::OkStatus();
  return Error(absl::StatusCode::kPermissionDenied, "web pages of the origin ", origin,
               " may not call this worker; to let them, start it with --allow-origin ", origin);
}

absl::Status AllowedOrigins::CheckOrigin(const HttpRequest& request, bool has_tls,
                                         bool has_key) const {
  const std::string origin = request.Header("origin"), authority = request.Header("host");
  const bool is_own_https = origin == NormalOrigin(Cat("https://", authority));
  const bool is_own_http = origin == NormalOrigin(Cat("http://", authority));
  // A proxy may end TLS before a port that has none.
  const bool is_own = has_tls   ? is_own_https
                      : has_key ? is_own_http || is_own_https
                                : is_own_http && NeedsNoDns(HostOf(authority).value_or(""));
  return is_own ? absl::OkStatus() : CheckOrigin(origin);
}

absl::Status AllowedOrigins::CheckHost(const HttpRequest& request,
                                       std::string_view own_host) const {
  const std::string authority = request.Header("host");
  if (authority.empty() || allows_all_) return absl::OkStatus();
  const std::optional<std::string> host = HostOf(authority);
  if (host && (NeedsNoDns(*host) || host == HostOf(own_host) || hosts_.contains(*host)))
    return absl::OkStatus();
  return Error(absl::StatusCode::kPermissionDenied, "the request is for the host ", authority,
               ", but this worker listens on loopback; if that is the name of your reverse proxy, "
               "start the worker with --allow-origin https://",
               authority, ", or have the proxy send \"Host: localhost\"");
}

std::map<std::string, std::string> AllowedOrigins::CorsHeaders(const HttpRequest& request) const {
  if (!allows_all_ && origins_.empty()) return {};
  std::map<std::string, std::string> headers = {{"Vary", "Origin"}};
  const std::string origin = request.Header("origin");
  if (origin.empty() || !CheckOrigin(origin).ok()) return headers;
  headers["Access-Control-Allow-Origin"] = origin;
  headers["Access-Control-Expose-Headers"] = "Retry-After, WWW-Authenticate, X-Request-Id";
  // Only a page that was named may use the browser's client certificate. Any page can be "null".
  if (origin != "null" && origins_.contains(origin)) {
    headers["Access-Control-Allow-Credentials"] = "true";
  }
  return headers;
}

std::optional<HttpResponse> AnswerPreflight(const HttpRequest& request) {
  if (request.method != "OPTIONS" || request.Header("origin").empty()) return std::nullopt;
  HttpResponse response{.status = 204,
                        .headers = {{"Access-Control-Allow-Methods", "GET, HEAD, POST, DELETE"},
                                    {"Access-Control-Max-Age", "600"}}};
  // OpenAI's JavaScript client sends a changing set of headers of its own.
  if (const std::string names = request.Header("access-control-request-headers"); !names.empty())
    response.headers["Access-Control-Allow-Headers"] = names;
  if (!request.Header("access-control-request-private-network").empty())
    response.headers["Access-Control-Allow-Private-Network"] = "true";
  return response;
}

}  // namespace kvrelay
