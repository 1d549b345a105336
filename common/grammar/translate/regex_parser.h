#pragma once

#include <absl/status/statusor.h>

#include <string_view>
#include <vector>

#include "common/grammar/translate/ebnf.h"

namespace kvrelay {

struct RegexNode {
  enum class Kind { kCharacter, kSequence, kChoice, kRepeat, kStart, kEnd };

  Kind kind = Kind::kSequence;
  CodePointRanges ranges;  // For kCharacter.
  std::vector<RegexNode> children;
  int min = 0;   // For kRepeat.
  int max = -1;  // For kRepeat. -1 is no limit.
};

// An expression that the whole of a text must match, or must not match.
struct RegexCondition {
  RegexNode node;
  bool negated = false;
};

enum class RegexMatch { kWhole, kAnywhere };

// Reads ECMAScript's syntax. Each lookahead at the start becomes a condition of its own.
absl::StatusOr<std::vector<RegexCondition>> ParseRegex(std::string_view pattern, RegexMatch match);

}  // namespace kvrelay
