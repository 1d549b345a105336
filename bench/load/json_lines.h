#pragma once

#include <absl/functional/function_ref.h>

#include <string_view>

#include "common/base/json.h"

namespace kvrelay::load {

// Calls `take` with the value on each line that is not blank or a # comment, or with each item if
// the whole text is one list. An object's keys come as PlainName() gives them. A failure gets the
// line's number.
absl::Status ForEachJsonLine(std::string_view text,
                             absl::FunctionRef<absl::Status(const Json&)> take);

// A number, or a string that holds one. NaN for all else.
double NumberOf(const Json& value);

// A member that is a whole number from `min` to `max`.
absl::StatusOr<int> WholeMember(const Json& object, std::string_view name, int min, int max);

}  // namespace kvrelay::load
