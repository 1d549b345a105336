#pragma once

#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace kvrelay {

inline constexpr char32_t kMaxCodePoint = 0x10FFFF;

// Inclusive ranges of code points.
using CodePointRanges = std::vector<std::pair<char32_t, char32_t>>;

std::u32string ToCodePoints(std::string_view utf8);
CodePointRanges ComplementOf(CodePointRanges ranges);

// Expressions in xgrammar's EBNF. Throughout this folder, an empty expression matches nothing.
std::string EbnfLiteral(std::string_view utf8);
std::string EbnfClass(const CodePointRanges& ranges);

// The rules of a grammar that is being written.
class EbnfRules {
 public:
  // A name for a rule that will be defined later, so that rules can be recursive.
  std::string NewName();
  void Define(std::string_view name, std::string_view body);

  // The name of a rule that matches any of `alternatives`. Equal rules are written once.
  std::string AnyOf(std::vector<std::string> alternatives);

  const std::string& text() const { return text_; }

 private:
  int num_names_ = 0;
  std::map<std::string, std::string> name_of_body_;
  std::string text_;
};

}  // namespace kvrelay
