#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <string>

namespace kvrelay {

// Reads all of a file or pipe. An error names the path and the cause.
absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path);

// Reads a text file in any of the encodings that DecodeText() accepts.
absl::StatusOr<std::string> ReadTextFile(const std::filesystem::path& path);

// Reads text that a command line names: a file, or standard input for "-". Unlike ReadTextFile(),
// it refuses invalid UTF-8.
absl::StatusOr<std::string> ReadUserText(const std::string& path);

// Whether the path exists. A broken link counts, so that opening it reports the cause.
bool IsPresent(const std::filesystem::path& path);

}  // namespace kvrelay
