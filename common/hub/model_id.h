// Hub ids, and the checks on every name that becomes part of a path in the cache.
#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <string_view>

namespace kvrelay::hub {

struct ModelId {
  std::string repo;      // "org/name" or "name"
  std::string revision;  // A branch, a tag or a commit.
  std::string gguf_tag;  // Chooses a GGUF file. Empty for a model in the format of transformers.
};

// Reads "repo", with an optional "@revision" and an optional ":tag" in either order. Text that can
// only be a path is reported as a missing file.
absl::StatusOr<ModelId> ParseModelId(std::string_view text);

// Whether `name` is one path component of letters, digits and "-_.+=" that does not start with a
// dot.
bool IsPlainName(std::string_view name);
// Whether `path` is such components joined by slashes.
bool IsPlainPath(std::string_view path);

bool IsLowerHex(std::string_view text, size_t num_digits);
// Git names a commit by its SHA-1 or, in a newer repository, by its SHA-256.
inline bool IsCommit(std::string_view text) { return IsLowerHex(text, 40) || IsLowerHex(text, 64); }

}  // namespace kvrelay::hub
