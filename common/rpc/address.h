#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <string_view>

namespace kvrelay {

struct Address {
  std::string host;  // an IPv6 address has no brackets here
  int port = 0;

  std::string ToString() const;
};

// Reads "host:port" or "[::1]:port".
absl::StatusOr<Address> ParseAddress(std::string_view text);

}  // namespace kvrelay
