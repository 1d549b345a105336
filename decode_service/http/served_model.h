#pragma once

#include <absl/status/status.h>

#include <string>

namespace kvrelay::http {

struct ServedModel {
  std::string name;  // The name that the model is served under.
  std::string root;  // Where it came from.

  // Fails with NOT_FOUND unless `asked` is empty or names this model.
  absl::Status Check(const std::string& asked) const;
};

}  // namespace kvrelay::http
