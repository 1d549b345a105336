#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <string>
#include <vector>

#include "common/grammar/translate/ebnf.h"
#include "common/grammar/translate/regex_parser.h"

namespace kvrelay {

inline constexpr int kMaxAutomatonStates = 4096;

// The texts that meet all of some conditions and have a length within bounds.
struct RegularLanguage {
  std::vector<RegexCondition> conditions;
  int64_t min_length = 0;   // In code points.
  int64_t max_length = -1;  // -1 is no limit.
};

enum class TextSpelling {
  kPlain,
  kBeforeLineBreak,  // Plain, and the caller puts a line break after it.
  kWholeAnswer,      // Plain, and nothing follows.
  kJsonString,       // With JSON's escapes, and followed by the closing quote.
  kBareString,       // Plain, and followed by the rule `quote`, which the caller defines.
};

// Writes one rule for each state of the language's deterministic automaton, and returns the first,
// or an empty expression if the language is empty. Such rules are never ambiguous, so a mask costs
// the same at any point of any text.
absl::StatusOr<std::string> WriteAutomaton(const RegularLanguage& language, TextSpelling spelling,
                                           EbnfRules& rules);

// The same for the texts that `pattern` matches as a whole.
absl::StatusOr<std::string> WriteRegex(std::string_view pattern, EbnfRules& rules,
                                       TextSpelling spelling = TextSpelling::kPlain);

}  // namespace kvrelay
