#include "common/net/address.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>
#include <netdb.h>

#include <algorithm>
#include <set>

#include "common/base/status.h"

namespace kvrelay {
namespace {

// The numeric addresses of one name.
struct Hosts {
  std::set<std::string> v4;
  std::set<std::string> v6;
};

absl::StatusOr<Hosts> LookUp(const std::string& name) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int error = getaddrinfo(name.c_str(), nullptr, &hints, &found);
  if (error == EAI_NONAME || error == EAI_NODATA) return Hosts();
  if (error != 0) {
    return Error(absl::StatusCode::kUnavailable, "cannot resolve ", name, ": ",
                 gai_strerror(error));
  }
  Hosts hosts;
  for (const addrinfo* each = found; each; each = each->ai_next) {
    char host[NI_MAXHOST];
    if (getnameinfo(each->ai_addr, each->ai_addrlen, host, sizeof host, nullptr, 0,
                    NI_NUMERICHOST) == 0) {
      (each->ai_family == AF_INET ? hosts.v4 : hosts.v6).insert(host);
    }
  }
  freeaddrinfo(found);
  return hosts;
}

}  // namespace

std::string Address::ToString() const {
  return host.find(':') == std::string::npos ? Cat(host, ":", port) : Cat("[", host, "]:", port);
}

absl::StatusOr<Address> ParseAddress(std::string_view text) {
  const size_t colon = text.rfind(':');
  std::string_view host = text.substr(0, colon);
  const bool has_brackets = host.starts_with('[') && host.ends_with(']');
  if (has_brackets) host = host.substr(1, host.size() - 2);
  int port = 0;
  if (colon == std::string_view::npos || host.empty() ||
      host.find_first_of(has_brackets ? "/ " : "/ :") != std::string_view::npos ||
      !absl::SimpleAtoi(std::string(text.substr(colon + 1)), &port) || port < 0 || port > 65535) {
    return InvalidArgument("\"", text, "\" is not HOST:PORT, such as 127.0.0.1:7100 or [::1]:7100");
  }
  return Address{std::string(host), port};
}

absl::StatusOr<std::vector<Address>> ParseAddressList(const std::string& text) {
  std::vector<Address> addresses;
  for (const absl::string_view item : absl::StrSplit(text, ',', absl::SkipWhitespace())) {
    KVRELAY_ASSIGN_OR_RETURN(addresses.emplace_back(),
                             ParseAddress(Cat(absl::StripAsciiWhitespace(item))));
  }
  return addresses;
}

absl::StatusOr<std::vector<Address>> Resolve(const Address& name) {
  KVRELAY_ASSIGN_OR_RETURN(const Hosts hosts, LookUp(name.host));
  std::vector<Address> addresses;
  for (const std::string& host : hosts.v4.empty() ? hosts.v6 : hosts.v4)
    addresses.push_back({host, name.port});
  return addresses;
}

bool IsLoopback(const Address& address) {
  const Hosts hosts = LookUp(address.host).value_or(Hosts());
  std::set<std::string> all = hosts.v4;
  all.insert(hosts.v6.begin(), hosts.v6.end());
  return !all.empty() && std::ranges::all_of(all, [](const std::string& host) {
    return host.starts_with("127.") || host.starts_with("::ffff:127.") || host == "::1";
  });
}

}  // namespace kvrelay
