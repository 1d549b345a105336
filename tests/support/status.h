// Matchers for absl::Status and absl::StatusOr.
#pragma once

#include <gmock/gmock.h>

#include <string>

#include "common/base/status.h"

namespace kvrelay::test {

inline const absl::Status& StatusOf(const absl::Status& status) { return status; }
template <typename T>
const absl::Status& StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

MATCHER(IsOk, "is OK") {
  *result_listener << StatusOf(arg);
  return StatusOf(arg).ok();
}

MATCHER_P(FailsWith, text, Cat("fails with a message that contains ", text)) {
  const absl::Status& status = StatusOf(arg);
  *result_listener << status;
  return !status.ok() && MessageOf(status).find(text) != std::string::npos;
}

MATCHER_P2(StatusIs, code, text, "") {
  return ::testing::ExplainMatchResult(FailsWith(text), arg, result_listener) &&
         StatusOf(arg).code() == code;
}

}  // namespace kvrelay::test

#define EXPECT_OK(expr) EXPECT_EQ(::kvrelay::test::StatusOf(expr), absl::OkStatus())
#define ASSERT_OK(expr) ASSERT_EQ(::kvrelay::test::StatusOf(expr), absl::OkStatus())
