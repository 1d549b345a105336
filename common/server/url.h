// The parts of URLs that an HTTP server reads, as RFC 3986, RFC 6454 and RFC 9112 define them.
#pragma once

#include <absl/status/statusor.h>

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace kvrelay {

struct RequestTarget {
  std::string authority;  // HOST[:PORT] of an absolute-form target, and otherwise empty.
  // Equivalent spellings give the same path: it has no query, no dot segments, no trailing slash
  // and no escaped unreserved characters. Other escapes stay, since "%2F" does not end a segment.
  std::string path;
  std::string query;  // As it was sent, without the "?".
};

// Reads the target of a request line: "/a?b", "http://host/a?b" or "*".
absl::StatusOr<RequestTarget> ParseRequestTarget(std::string_view target);

// The decoded names and values of a query such as "a=1&b=x+y", in order.
std::vector<std::pair<std::string, std::string>> ParseQuery(std::string_view query);

// Replaces each %XX by its byte.
std::string PercentDecode(std::string_view text);

// The host of HOST[:PORT], in lower case, without an IPv6 address's brackets or a trailing dot.
// Returns nullopt for anything else.
std::optional<std::string> HostOf(std::string_view authority);

// SCHEME://HOST[:PORT] as a browser writes it in the Origin header: in lower case, without a
// default port or a trailing slash. Returns nullopt for anything else, such as a URL with a path.
std::optional<std::string> NormalOrigin(std::string_view text);

}  // namespace kvrelay
