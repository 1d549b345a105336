// Hub ids, and the checks on every name that becomes part of a path in the cache.
#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <string_view>

namespace kvrelay::hub {

struct ModelId {
  std::string repo;      // "org/name" or "name"
  std::string revision;  // a branch, a tag or a commit
};

// Reads "repo" or "repo@revision". What can only be a path is reported as a missing one.
absl::StatusOr<ModelId> ParseModelId(std::string_view text);

// One path component made of letters, digits and "-_.+=", not starting with a dot.
bool IsPlainName(std::string_view name);
// Such components, joined by slashes.
bool IsPlainPath(std::string_view path);

bool IsLowerHex(std::string_view text, size_t num_digits);
// Git names a commit by its SHA-1 or, in a newer repository, by its SHA-256.
inline bool IsCommit(std::string_view text) { return IsLowerHex(text, 40) || IsLowerHex(text, 64); }

}  // namespace kvrelay::hub
