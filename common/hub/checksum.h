#pragma once

#include <absl/status/status.h>

#include <filesystem>
#include <string_view>

namespace kvrelay::hub {

// Checks a file against its etag, which is its Git object id or, for a large file, its SHA-256. An
// etag that is not 40 or 64 hex digits says nothing about the contents, and passes. A mismatch is
// kDataLoss.
absl::Status VerifyChecksum(const std::filesystem::path& path, std::string_view etag);

}  // namespace kvrelay::hub
