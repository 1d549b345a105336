#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <string>
#include <string_view>

namespace kvrelay {

// Reads "4096", "512MiB", "1.5 GB" or "2Gi", in any letter case. KB, MB, GB and TB are powers of
// 1000, as are K, M, G and T; the forms with an i are powers of 1024.
absl::StatusOr<int64_t> ParseBytes(std::string_view text);

// "512 B", "1.5 MiB".
std::string FormatBytes(int64_t size_bytes);

constexpr int64_t CeilDiv(int64_t numerator, int64_t denominator) {
  return (numerator + denominator - 1) / denominator;
}

}  // namespace kvrelay
