#pragma once

#include <absl/status/statusor.h>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "common/base/tenant.h"
#include "common/net/reloading.h"

namespace kvrelay {

// What the holder of a key gets.
struct KeyGrant {
  Tenant owner = kNoTenant;
  int priority = 0;

  bool operator==(const KeyGrant&) const = default;
};

// Returns the key in the value of an Authorization header, or nullopt if that is not "Bearer KEY".
std::optional<std::string> BearerKey(const std::string& authorization);

// The keys in a file, which is reloaded when it changes. A line is KEY [OWNER] [priority=N], and #
// starts a comment. Thread-safe.
class KeyFile {
 public:
  // Returns null for an empty path.
  static absl::StatusOr<std::unique_ptr<KeyFile>> Open(const std::string& path);

  std::optional<KeyGrant> Find(std::string_view key) const;
  std::string first_key() const { return keys_->Get()->first; }

 private:
  struct Keys {
    std::string first;
    // Indexed by each key's SHA-256, so that the time of a look-up reveals nothing about any key.
    std::map<std::string, KeyGrant> grants;
  };

  static absl::StatusOr<std::shared_ptr<Keys>> Parse(const std::string& path,
                                                     const std::string& contents);

  std::unique_ptr<Reloading<Keys>> keys_;
};

}  // namespace kvrelay
