// Reads typed members of a tokenizer's JSON files. Every error names the member.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "common/base/json.h"
#include "common/base/status.h"

namespace kvrelay {

// An id or a count: an integer from 0 that fits an int.
inline std::optional<int> AsIndex(const Json& value) {
  if (!value.is_number_unsigned()) return std::nullopt;
  if (value.get<uint64_t>() >= std::numeric_limits<int>::max()) return std::nullopt;
  return value.get<int>();
}

inline absl::StatusOr<int> IndexField(const Json& object, std::string_view key) {
  const Json* value = FindMember(object, key);
  const std::optional<int> index = value == nullptr ? std::nullopt : AsIndex(*value);
  if (!index) return InvalidArgument("\"", key, "\" must be an integer from 0");
  return *index;
}

inline absl::StatusOr<bool> BoolField(const Json& object, std::string_view key, bool fallback) {
  const Json* value = FindMember(object, key);
  if (value == nullptr) return fallback;
  if (!value->is_boolean()) return InvalidArgument("\"", key, "\" must be true or false");
  return value->get<bool>();
}

// Without a `fallback` the member must be there.
inline absl::StatusOr<std::string> StringField(const Json& object, std::string_view key,
                                               const char* fallback = nullptr) {
  const Json* value = FindMember(object, key);
  if (value == nullptr && fallback != nullptr) return fallback;
  if (value == nullptr || !value->is_string()) {
    return InvalidArgument("\"", key, "\" must be a string");
  }
  return value->get<std::string>();
}

inline absl::StatusOr<std::span<const Json>> ListField(const Json& object, std::string_view key) {
  const Json* value = FindMember(object, key);
  if (value == nullptr || !value->is_array()) {
    return InvalidArgument("\"", key, "\" must be a list");
  }
  return std::span<const Json>(value->get_ref<const Json::array_t&>());
}

}  // namespace kvrelay
