// The filters of single values: text, numbers and JSON.

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>

#include <cmath>

#include "common/text/template/access.h"
#include "common/text/template/builtins.h"
#include "common/text/template/error.h"
#include "common/text/template/format.h"
#include "common/text/template/operators.h"
#include "common/text/template/strings.h"
#include "common/text/template/unicode.h"

namespace kvrelay::jinja {
namespace {

String Text(const Call& call) { return ToString(call.runtime, call.self); }

template <std::string (*kMapping)(std::string_view)>
Value CaseFilter(const Call& call) {
  return ChangeCase(call.runtime, Text(call), kMapping);
}

// Unlike str.title(), the filter starts a word only after space, a hyphen or an opening bracket.
std::string TitleWords(std::string_view text) {
  const auto is_separator = [](std::string_view rest) {
    const char32_t c = PopChar(rest);
    return IsSpace(c) || std::u32string_view(U"-({[<").find(c) != std::u32string_view::npos;
  };
  std::string out;
  while (!text.empty()) {
    const std::string_view first = FirstCharacter(text);
    size_t end = first.size();
    while (end < text.size() && is_separator(text.substr(end)) == is_separator(first)) {
      end += FirstCharacter(text.substr(end)).size();
    }
    out += Upper(first) + Lower(text.substr(first.size(), end - first.size()));
    text.remove_prefix(end);
  }
  return out;
}

Value TitleFilter(const Call& call) {
  return ChangeCase(call.runtime, {Text(call).text}, TitleWords);
}

Value ReplaceFilter(const Call& call) {
  Runtime& runtime = call.runtime;
  return Replace(runtime, Text(call).text, ToString(runtime, call.Get(0)).text,
                 ToString(runtime, call.Get(1)).text,
                 call.Get(2).Is<None>() ? -1 : ExpectInteger(call.Get(2)));
}

// An indentation is given as a string or as a number of spaces.
std::string_view Indentation(Runtime& runtime, const Value& width) {
  return ExpectString(width.Is<String>() ? width : Compute(runtime, String{" "}, "*", width));
}

Value Indent(const Call& call) {
  Runtime& runtime = call.runtime;
  const std::string_view indentation = Indentation(runtime, call.Get(0, 4));
  const String text{runtime.Concat(ExpectString(call.self), "\n")};
  const std::vector<Value> lines = SplitLines(runtime, text, /*keep_ends=*/false);
  SourcedText out;
  for (size_t i = 0; i < lines.size(); ++i) {
    if (i > 0) runtime.Append(out, "\n");
    const bool indented = i == 0 ? IsTrue(call.Get(1)) : IsTrue(lines[i]) || IsTrue(call.Get(2));
    if (indented) runtime.Append(out, indentation);
    runtime.Append(out, ExpectString(lines[i]));
  }
  return String{runtime.NewString(out).text, Text(call).markup};
}

Value ToJsonFilter(const Call& call) {
  JsonStyle style{.ensure_ascii = IsTrue(call.Get(0)), .sort_keys = IsTrue(call.Get(3))};
  if (!call.Get(1).Is<None>()) {
    style.indent = Indentation(call.runtime, call.Get(1));
    style.item_separator = ",";
  }
  if (!call.Get(2).Is<None>()) {
    const Items separators = Iterate(call.runtime, call.Get(2));
    if (separators.size() != 2) Fail("'tojson' needs two separators, not ", separators.size());
    style.item_separator = ExpectString(separators[0]);
    style.key_separator = ExpectString(separators[1]);
  }
  return ToJson(call.runtime, call.self, style);
}

Value Default(const Call& call) {
  const bool missing = IsTrue(call.Get(1)) ? !IsTrue(call.self) : call.self.Is<Undefined>();
  return missing ? call.Get(0, String{}) : call.self;
}

// The number that Python reads from `text`, or None.
Value ReadNumber(Runtime& runtime, std::string_view text) {
  runtime.Spend(text.size() / 4);
  std::string digits;
  for (text = StripLeft(StripRight(text)); !text.empty();) {
    const char32_t c = PopChar(text);
    if (c > 0x7F && IsDigit(c)) Unsupported(0, "reading the digit ", ToUtf8(c));
    if (c > 0x7F || c == 'x' || c == 'X' || c == '(') return None{};  // Abseil would read more.
    const bool groups_digits = c == '_' && !digits.empty() && absl::ascii_isdigit(digits.back()) &&
                               !text.empty() && absl::ascii_isdigit(text[0]);
    if (!groups_digits) digits += static_cast<char>(c);
  }
  if (int64_t integer; absl::SimpleAtoi(digits, &integer)) return integer;
  if (double number; absl::SimpleAtod(digits, &number)) return number;
  return None{};
}

Value NumberIn(const Call& call) {
  ExpectDefined(call.self);
  return call.self.Is<String>() ? ReadNumber(call.runtime, ExpectString(call.self)) : call.self;
}

Value ToInteger(const Call& call) {
  const Value value = NumberIn(call);
  if (const auto integer = AsInteger(value)) return *integer;
  const auto number = AsNumber(value);
  if (!number || !std::isfinite(*number)) return call.Get(0, 0);
  if (std::abs(*number) >= 0x1p63) Fail(*number, " does not fit in 64 bits");
  return static_cast<int64_t>(*number);
}

Value ToFloat(const Call& call) {
  const auto number = AsNumber(NumberIn(call));
  return number ? Value(*number) : call.Get(0, 0.0);
}

Value Abs(const Call& call) {
  if (const double* number = call.self.If<double>()) return std::abs(*number);
  return ApplySign(ExpectInteger(call.self) < 0 ? "-" : "+", call.self);
}

Value Trim(const Call& call) { return Strip(call.runtime, Text(call), call.Get(0), Ends::kBoth); }
Value EscapeFilter(const Call& call) { return Escape(call.runtime, Text(call)); }

constexpr Builtin kValueFilters[] = {
    {"trim", "chars?", Trim},
    {"tojson", "ensure_ascii? indent? separators? sort_keys?", ToJsonFilter},
    {"string", "", [](const Call& c) -> Value { return Text(c); }},
    {"default", "default_value? boolean?", Default},
    {"d", "default_value? boolean?", Default},
    {"safe", "",
     [](const Call& c) -> Value {
       return String{Text(c).text, /*markup=*/true};
     }},
    {"escape", "", EscapeFilter},
    {"e", "", EscapeFilter},
    {"upper", "", CaseFilter<Upper>},
    {"lower", "", CaseFilter<Lower>},
    {"capitalize", "", CaseFilter<Capitalize>},
    {"title", "", TitleFilter},
    {"replace", "old new count?", ReplaceFilter},
    {"indent", "width? first? blank?", Indent},
    {"int", "default?", ToInteger},
    {"float", "default?", ToFloat},
    {"abs", "", Abs},
};

}  // namespace

std::span<const Builtin> ValueFilters() { return kValueFilters; }

}  // namespace kvrelay::jinja
