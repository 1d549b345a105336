#pragma once

#include <absl/status/statusor.h>

#include <map>
#include <string>

#include "common/base/constraint.h"

namespace kvrelay {

// Both maps are by a special token's text.
struct SpecialTokens {
  // The bytes that stand for it, which are empty for an end token.
  std::map<std::string, std::string> spellings;
  std::map<std::string, int> ids;
};

// Returns what xgrammar is to read: a structural tag for a structural tag, and otherwise EBNF.
// Neither has a JSON schema or a regular expression left in it. Its cost has no bound of its own.
absl::StatusOr<std::string> TranslateConstraint(const Constraint& constraint,
                                                const SpecialTokens& specials);

}  // namespace kvrelay
