#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <string>

namespace kvrelay {

// The whole of a file or pipe. An error names the path and the cause.
absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path);

// The same, less a leading UTF-8 byte order mark.
absl::StatusOr<std::string> ReadTextFile(const std::filesystem::path& path);

// True for a broken link too, so that opening it reports the cause.
bool IsPresent(const std::filesystem::path& path);

}  // namespace kvrelay
