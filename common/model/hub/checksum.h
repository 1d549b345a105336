#pragma once

#include <absl/status/status.h>

#include <filesystem>
#include <string_view>

namespace kvrelay::hub {

// Checks a file against its etag: 64 hex digits are its SHA-256, and 40 are its Git object id.
// Any other etag says nothing about the contents, and passes. A mismatch is kDataLoss.
absl::Status VerifyChecksum(const std::filesystem::path& path, std::string_view etag);

}  // namespace kvrelay::hub
