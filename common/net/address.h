#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <string_view>
#include <vector>

namespace kvrelay {

struct Address {
  std::string host;  // An IPv6 address has no brackets here.
  int port = 0;

  std::string ToString() const;
};

// Reads "host:port" or "[::1]:port".
absl::StatusOr<Address> ParseAddress(std::string_view text);
// Reads a comma list of addresses, which may be empty.
absl::StatusOr<std::vector<Address>> ParseAddressList(const std::string& text);

// Looks up the numeric addresses of a host, and sorts them. If it has IPv4 addresses, only those
// are returned, so that a dual-stack worker does not count twice. An unknown name gives an empty
// list, and a DNS failure an error. Blocks.
absl::StatusOr<std::vector<Address>> Resolve(const Address& name);

// Whether every address of the host is a loopback address.
bool IsLoopback(const Address& address);

}  // namespace kvrelay
