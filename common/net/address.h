#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <string_view>
#include <vector>

namespace kvrelay {

struct Address {
  std::string host;  // an IPv6 address has no brackets here
  int port = 0;

  std::string ToString() const;
};

// Reads "host:port" or "[::1]:port".
absl::StatusOr<Address> ParseAddress(std::string_view text);
// The same for a comma list, which may be empty.
absl::StatusOr<std::vector<Address>> ParseAddressList(const std::string& text);

// The numeric addresses of a host, sorted: its IPv4 ones if it has any, since a worker that has
// both kinds must not count twice. None for an unknown name; an error if DNS does not say. Blocks.
absl::StatusOr<std::vector<Address>> Resolve(const Address& name);

// Whether only this machine can reach it.
bool IsLoopback(const Address& address);

}  // namespace kvrelay
