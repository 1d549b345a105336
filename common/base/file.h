#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <string>

namespace kvrelay {

// The whole of a file or pipe. An error names the path and the cause.
absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path);

// The same, less a leading UTF-8 byte order mark.
absl::StatusOr<std::string> ReadTextFile(const std::filesystem::path& path);

}  // namespace kvrelay
