#include "common/rpc/address.h"

#include <absl/strings/numbers.h>

#include "common/base/status.h"

namespace kvrelay {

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

}  // namespace kvrelay
