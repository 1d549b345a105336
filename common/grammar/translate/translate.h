#pragma once

#include <absl/status/statusor.h>

#include <map>
#include <string>

#include "common/base/constraint.h"

namespace kvrelay {

// From a special token's text to the bytes that stand for it, which are empty for an end token.
using SpecialSpellings = std::map<std::string, std::string>;

// Returns what xgrammar is to read: a structural tag for a structural tag, and otherwise EBNF.
// Neither has a JSON schema or a regular expression left in it. Its cost has no bound of its own.
absl::StatusOr<std::string> TranslateConstraint(const Constraint& constraint,
                                                const SpecialSpellings& specials);

}  // namespace kvrelay
