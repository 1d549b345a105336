#include "common/grammar/translate/regex_parser.h"

#include <algorithm>
#include <optional>
#include <string>

#include "common/base/status.h"
#include "common/base/utf8.h"

namespace kvrelay {
namespace {

using RegexKind = RegexNode::Kind;

RegexNode CharacterNode(CodePointRanges ranges) {
  return {.kind = RegexKind::kCharacter, .ranges = std::move(ranges)};
}

RegexNode AnyTextNode() {
  return {.kind = RegexKind::kRepeat, .children = {CharacterNode({{0, kMaxCodePoint}})}};
}

class RegexParser {
 public:
  explicit RegexParser(std::string_view pattern) : text_(ToCodePoints(pattern)) {}

  absl::StatusOr<std::vector<RegexCondition>> Parse(RegexMatch match) {
    std::vector<RegexCondition> conditions;
    const bool anchored = Take(U"^");
    while (anchored || match == RegexMatch::kWhole) {
      const bool negated = Take(U"(?!");
      if (!negated && !Take(U"(?=")) break;
      conditions.push_back({{.children = {GroupBody(1), AnyTextNode()}}, negated});
    }
    if (conditions.empty()) at_ = 0;
    RegexNode node = Choice(0);
    if (More()) Fail("this ) closes no group");
    if (!conditions.empty() && node.children.size() > 1) {
      Fail("a lookahead in one of several alternatives is not supported");
    }
    if (match == RegexMatch::kAnywhere) {
      node = {.children = {conditions.empty() ? AnyTextNode() : RegexNode(), node, AnyTextNode()}};
    }
    conditions.push_back({std::move(node)});
    KVRELAY_RETURN_IF_ERROR(status_);
    return conditions;
  }

 private:
  static constexpr int kMaxDepth = 64;

  bool More() const { return status_.ok() && at_ < text_.size(); }
  bool Sees(std::u32string_view next) const { return text_.compare(at_, next.size(), next) == 0; }
  bool Take(std::u32string_view next) {
    if (!Sees(next)) return false;
    at_ += next.size();
    return true;
  }
  void Fail(std::string_view why) {
    status_.Update(InvalidArgument("at character ", at_, ", ", why));
  }

  RegexNode Choice(int depth) {
    RegexNode choice{.kind = RegexKind::kChoice};
    if (depth > kMaxDepth) Fail(Cat("groups nest more than ", kMaxDepth, " levels deep"));
    do {
      RegexNode sequence;
      while (More() && !Sees(U"|") && !Sees(U")")) sequence.children.push_back(Repeat(Atom(depth)));
      choice.children.push_back(std::move(sequence));
    } while (Take(U"|"));
    return choice;
  }

  RegexNode GroupBody(int depth) {
    RegexNode node = Choice(depth);
    if (!Take(U")")) Fail("a ) is missing");
    return node;
  }

  RegexNode Atom(int depth) {
    if (Take(U"^")) return {.kind = RegexKind::kStart};
    if (Take(U"$")) return {.kind = RegexKind::kEnd};
    if (Take(U".")) {
      return CharacterNode(ComplementOf({{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}}));
    }
    if (Take(U"[")) return CharacterNode(Class());
    if (Sees(U"*") || Sees(U"+") || Sees(U"?")) Fail("there is nothing to repeat");
    if (!Take(U"(")) return CharacterNode(Character());
    if (Sees(U"?=") || Sees(U"?!") || Sees(U"?<=") || Sees(U"?<!")) {
      Fail("the only supported lookaround is a lookahead right after a leading ^");
    } else if (Take(U"?<") || Take(U"?P<")) {
      while (More() && !Take(U">")) ++at_;
    } else if (!Take(U"?:") && Sees(U"?")) {
      Fail("flags are not supported");
    }
    return GroupBody(depth + 1);
  }

  RegexNode Repeat(RegexNode atom) {
    RegexNode repeat{.kind = RegexKind::kRepeat};
    const size_t start = at_;
    if (Take(U"+")) {
      repeat.min = 1;
    } else if (Take(U"?")) {
      repeat.max = 1;
    } else if (Take(U"{")) {
      const std::optional<int> min = Count();
      repeat.min = min.value_or(0);
      repeat.max = Take(U",") ? Count().value_or(-1) : min.value_or(-1);
      if ((!min && repeat.max < 0) || !Take(U"}")) {  // Then the brace is an ordinary character.
        at_ = start;
        return atom;
      }
      if (repeat.max >= 0 && repeat.max < repeat.min) Fail("the counts are out of order");
    } else if (!Take(U"*")) {
      return atom;
    }
    Take(U"?");  // A lazy repetition matches the same texts.
    repeat.children.push_back(std::move(atom));
    return repeat;
  }

  std::optional<int> Count() {
    std::optional<int> count;
    while (More() && text_[at_] >= '0' && text_[at_] <= '9') {
      count = std::min(count.value_or(0), 100'000'000) * 10 + static_cast<int>(text_[at_++] - '0');
    }
    return count;
  }

  CodePointRanges Class() {
    const bool negated = Take(U"^");
    if (Sees(U"]")) Fail("a ] at the start of a class needs a backslash");
    const auto is_single = [](const CodePointRanges& r) {
      return r.size() == 1 && r[0].first == r[0].second;
    };
    CodePointRanges ranges;
    while (More() && !Sees(U"]")) {
      if (Sees(U"[:")) Fail("POSIX classes are not supported");
      CodePointRanges item = Character();
      if (is_single(item) && !Sees(U"-]") && Take(U"-")) {
        const CodePointRanges last = Character();
        if (!is_single(last) || last[0].first < item[0].first) {
          Fail("the range is not valid");
          break;
        }
        item[0].second = last[0].first;
      }
      ranges.insert(ranges.end(), item.begin(), item.end());
    }
    if (!Take(U"]")) Fail("a ] is missing");
    return negated ? ComplementOf(ranges) : ranges;
  }

  // Reads one character or one escape.
  CodePointRanges Character() {
    const bool escaped = Take(U"\\");
    if (!More()) {
      Fail("the expression ends too early");
      return {};
    }
    char32_t c = text_[at_++];
    const bool alphanumeric = (c >= '0' && c <= '9') || ((c | 32) >= 'a' && (c | 32) <= 'z');
    if (!escaped || !alphanumeric) return {{c, c}};
    if (CodePointRanges ranges = NamedClass(c | 32); !ranges.empty()) {
      return c >= 'a' ? ranges : ComplementOf(ranges);
    }
    if (const size_t i = std::u32string_view(U"tnvfr").find(c); i != std::u32string_view::npos) {
      c = '\t' + i;
    } else if (c == 'x' || c == 'u') {
      c = Hexadecimal(c == 'x' ? 2 : 4);
    } else {
      Fail(Cat("the escape \\", ToUtf8(c), " is not supported"));
    }
    return {{c, c}};
  }

  static CodePointRanges NamedClass(char32_t letter) {
    if (letter == 'd') return {{'0', '9'}};
    if (letter == 'w') return {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
    if (letter != 's') return {};
    return {{'\t', '\r'},     {' ', ' '},       {0xA0, 0xA0},     {0x1680, 0x1680},
            {0x2000, 0x200A}, {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F},
            {0x3000, 0x3000}, {0xFEFF, 0xFEFF}};
  }

  char32_t Hexadecimal(int num_digits) {
    char32_t value = 0;
    for (int i = 0; i < num_digits; ++i) {
      const size_t digit = More()
                               ? std::u32string_view(U"0123456789abcdefABCDEF").find(text_[at_++])
                               : std::u32string_view::npos;
      if (digit == std::u32string_view::npos) Fail("a hexadecimal digit is missing");
      value = value * 16 + (digit < 16 ? digit : digit - 6);
    }
    return status_.ok() ? value : 0;
  }

  const std::u32string text_;
  size_t at_ = 0;
  absl::Status status_;  // The first error. Once there is one, every loop ends.
};

}  // namespace

absl::StatusOr<std::vector<RegexCondition>> ParseRegex(std::string_view pattern, RegexMatch match) {
  return RegexParser(pattern).Parse(match);
}

}  // namespace kvrelay
