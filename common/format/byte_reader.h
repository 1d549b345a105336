#pragma once

#include <absl/status/statusor.h>

#include <bit>
#include <cstdint>
#include <cstring>
#include <string_view>

#include "common/base/status.h"

namespace kvrelay {

static_assert(std::endian::native == std::endian::little);

inline absl::Status Truncated() {
  return absl::DataLossError("the file is truncated or damaged; fetch it again");
}

// The unsigned little-endian integer that up to eight bytes spell.
inline uint64_t LittleEndian(std::string_view bytes) {
  uint64_t value = 0;
  if (!bytes.empty()) std::memcpy(&value, bytes.data(), bytes.size());
  return value;
}

// Removes the first `size` bytes of `input` and returns them.
inline absl::StatusOr<std::string_view> Take(std::string_view& input, uint64_t size) {
  if (size > input.size()) return Truncated();
  const std::string_view taken = input.substr(0, size);
  input.remove_prefix(size);
  return taken;
}

inline absl::StatusOr<uint64_t> TakeInteger(std::string_view& input, int size) {
  KVRELAY_ASSIGN_OR_RETURN(const std::string_view bytes, Take(input, size));
  return LittleEndian(bytes);
}

}  // namespace kvrelay
