#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <string_view>

namespace kvrelay {

// Rewrites a regular expression of tokenizer.json, which is meant for Oniguruma, so that PCRE2
// matches the same text. A construct that the two are not known to agree on is refused by name.
absl::StatusOr<std::string> ToPcre2Syntax(std::string_view regex);

}  // namespace kvrelay
