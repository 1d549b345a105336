#pragma once

#include <absl/functional/function_ref.h>

#include <string_view>

#include "common/base/json.h"

namespace kvrelay::load {

// Calls `take` with the value on each line that is not blank or a # comment, or with each item if
// the whole text is one list. An object's keys are normalised by PlainName(). An error gets the
// line's number.
absl::Status ForEachJsonLine(std::string_view text,
                             absl::FunctionRef<absl::Status(const Json&)> take);

// Reads a number, or a string that holds one. Anything else gives NaN.
double NumberOf(const Json& value);

// Reads a member that must be a whole number from `min` to `max`.
absl::StatusOr<int> WholeMember(const Json& object, std::string_view name, int min, int max);

}  // namespace kvrelay::load
