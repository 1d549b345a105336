// Building and passing on absl::Status.
#pragma once

#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <absl/strings/str_cat.h>

#include <string>
#include <string_view>
#include <utility>

namespace kvrelay {
namespace internal {

// The distributions' Abseil has a string_view of its own, which std::string_view does not become.
inline absl::string_view Piece(std::string_view text) { return {text.data(), text.size()}; }
template <typename T>
const T& Piece(const T& value) {
  return value;
}

}  // namespace internal

// Joins strings and numbers.
template <typename... Pieces>
std::string Cat(const Pieces&... pieces) {
  return absl::StrCat(internal::Piece(pieces)...);
}

template <typename... Pieces>
absl::Status Error(absl::StatusCode code, const Pieces&... pieces) {
  return absl::Status(code, Cat(pieces...));
}

template <typename... Pieces>
absl::Status InvalidArgument(const Pieces&... pieces) {
  return Error(absl::StatusCode::kInvalidArgument, pieces...);
}

template <typename... Pieces>
absl::Status Unimplemented(const Pieces&... pieces) {
  return Error(absl::StatusCode::kUnimplemented, pieces...);
}

inline std::string MessageOf(const absl::Status& status) { return Cat(status.message()); }

// Puts "context: " before the message of a failure.
inline absl::Status Annotate(const absl::Status& status, std::string_view context) {
  return status.ok() ? status : Error(status.code(), context, ": ", status.message());
}

}  // namespace kvrelay

#define KVRELAY_RETURN_IF_ERROR(expr) \
  KVRELAY_RETURN_IF_ERROR_IMPL(KVRELAY_CONCAT(status_, __COUNTER__), expr)

#define KVRELAY_RETURN_IF_ERROR_IMPL(status, expr)                 \
  do {                                                             \
    if (absl::Status status = (expr); !status.ok()) return status; \
  } while (false)

#define KVRELAY_ASSIGN_OR_RETURN(target, expr) \
  KVRELAY_ASSIGN_OR_RETURN_IMPL(KVRELAY_CONCAT(result_, __LINE__), target, expr)

#define KVRELAY_ASSIGN_OR_RETURN_IMPL(result, target, expr) \
  auto result = (expr);                                     \
  if (!result.ok()) return std::move(result).status();      \
  target = *std::move(result)

#define KVRELAY_CONCAT(a, b) KVRELAY_CONCAT_IMPL(a, b)
#define KVRELAY_CONCAT_IMPL(a, b) a##b
