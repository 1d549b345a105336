// Setters for the kinds of value that several of the command's flags take.
#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <string_view>
#include <vector>

#include "common/base/token.h"
#include "common/base/utf8.h"
#include "common/flags/flags.h"

namespace kvrelay::command {

template <typename String>
FlagSetter Store(String& target) {
  return [&target](const std::string& value) {
    target = value;
    return absl::OkStatus();
  };
}

// For a value that goes into a protobuf string, and so must be valid UTF-8.
template <typename String>
FlagSetter StoreText(String& target) {
  return [&target](const std::string& value) {
    target = value;
    return CheckUtf8(value);
  };
}

FlagSetter Append(std::vector<std::string>& target);

// Reads "1,2,3", "1 2 3" or "[1, 2, 3]". An error says that a word is not `what`.
absl::StatusOr<std::vector<Token>> ParseTokenIds(std::string_view text,
                                                 const char* what = "a token id");

}  // namespace kvrelay::command
