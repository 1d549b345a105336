#include "common/grammar/translate/schema_scalars.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>

#include "common/base/constraint.h"
#include "common/base/status.h"
#include "common/base/utf8.h"
#include "common/grammar/translate/automaton.h"

// From cpp/json_schema_converter.h, which is not among xgrammar's public headers.
namespace xgrammar {
std::string GenerateRangeRegex(std::optional<int64_t> start, std::optional<int64_t> end);
std::string GenerateFloatRangeRegex(std::optional<double> start, std::optional<double> end,
                                    bool exclusive_start, bool exclusive_end);
}  // namespace xgrammar

namespace kvrelay {
namespace {

// Each expression matches only valid values of its format, and all the usual ones. An empty one
// stands for a format that every string meets.
const std::map<std::string, std::string>& FormatPatterns() {
  static const auto patterns = [] {
    const std::string leap = "(0[48]|[2468][048]|[13579][26])";
    const std::string date =
        Cat(R"(([1-9]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30))",
            R"(|(0[13578]|1[02])-31)|([1-9]\d)", leap, "|([2468][048]|[13579][26])00)-02-29)");
    const std::string minute = R"(([01]\d|2[0-3]):[0-5]\d)";
    const std::string time = Cat(minute, R"(:[0-5]\d(\.\d{1,9})?(Z|[+-])", minute, ")");
    const std::string octet = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
    const std::string label = "[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*";
    const std::string host = Cat(label, "(\\.", label, ")*");
    const std::string uri_character = R"(([\w.~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2}))";
    const std::string hex = "[0-9a-fA-F]";
    const std::string group = hex + "{1,4}";
    const std::string groups = Cat("(", group, "(:", group, ")");
    const std::string clock = R"(T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S))";
    return std::map<std::string, std::string>{
        {"date", date},
        {"time", time},
        {"date-time", Cat(date, "T", time)},
        {"duration",
         Cat(R"(P(\d+W|(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)()", clock, ")?|", clock, ")")},
        {"email", Cat(R"([\w+-]+(\.[\w+-]+)*@)", host, "\\.[a-zA-Z]{2,}")},
        {"hostname", host},
        {"ipv4", Cat(octet, "(\\.", octet, "){3}")},
        {"ipv6", Cat(groups, "{7})|", groups, "{0,3})?::", groups, "{0,2})?")},
        {"uri", Cat("[a-z][a-z0-9+.-]*:(//", host, R"((:\d{1,5})?([/?])", uri_character, "*)?|\\w",
                    uri_character, "*)(#", uri_character, "*)?")},
        {"uuid", Cat(hex, "{8}(-", hex, "{4}){3}-", hex, "{12}")},
        {"uuid4", Cat(hex, "{8}-", hex, "{4}-4", hex, "{3}-[89abAB]", hex, "{3}-", hex, "{12}")},
        {"binary", ""},
        {"password", ""},
        {"path", ""},
    };
  }();
  return patterns;
}

absl::Status AddPattern(const SchemaTerm& term, std::string_view pattern, RegexMatch match,
                        RegularLanguage& language) {
  const auto conditions = ParseRegex(pattern, match);
  if (!conditions.ok()) return term.Refuse(MessageOf(conditions.status()));
  language.conditions.insert(language.conditions.end(), conditions->begin(), conditions->end());
  return absl::OkStatus();
}

std::string StringOpener(ValueStyle style) {
  if (style == ValueStyle::kXmlParameter) return "";
  return style == ValueStyle::kJson ? R"("\"" )" : "quote ";
}

// The expression for one value in the bare style. It is empty if the value holds kBareQuote.
std::string WriteBareValue(const OrderedJson& value) {
  if (value.is_string()) {
    const auto& text = value.get_ref<const std::string&>();
    return text.find(kBareQuote) == text.npos ? Cat("quote ", EbnfLiteral(text), " quote") : "";
  }
  if (!value.is_structured()) return EbnfLiteral(value.dump());
  std::string items;
  for (const auto& item : value.items()) {
    const std::string key = value.is_object() ? WriteKey(item.key(), ValueStyle::kBare) : R"("")";
    const std::string written = WriteBareValue(item.value());
    if (key.empty() || written.empty()) return "";
    items += Cat(items.empty() ? "" : R"("," )", key, " ", written, " ");
  }
  return value.is_object() ? Cat(R"("{" )", items, R"("}")") : Cat(R"("[" )", items, R"("]")");
}

// xgrammar counts quickly only a run of plain characters, and cannot add up several runs. So the
// allowed length is cut into shares, and each escape or line break uses up the share that it is in.
std::string WriteLongString(int64_t min, int64_t max, ValueStyle style, EbnfRules& rules) {
  constexpr int kNumShares = 8;
  const bool is_json = style == ValueStyle::kJson;
  const std::string open = StringOpener(style);
  const std::string close = style == ValueStyle::kXmlParameter ? R"("\n")" : open;
  const std::string interruption = is_json ? R"("\\" escape )" : R"("\n" )";
  const auto run = [&](int64_t low, int64_t high) {
    return Cat(is_json ? R"([^"\\\x00-\x1f])" : R"([^<\n])", "{", std::max<int64_t>(low, 0), ",",
               high < 0 ? "" : Cat(high), "} ");
  };
  if (max < 0) {
    const std::string any_rest = is_json ? "string_rest" : "[^<]* " + close;
    return open + rules.AnyOf({run(min, -1) + close, run(min - 1, -1) + interruption + any_rest});
  }
  const int64_t share = max / kNumShares;
  std::vector<std::string> after(kNumShares + 1);  // What may follow so many shares.
  for (int used = kNumShares; used >= 0; --used) {
    const int64_t least = used == 0 ? min : 0;
    const int64_t left = max - used * share;
    std::vector<std::string> alternatives = {left == 0 ? close : run(least, left) + close};
    for (int n = 1; used + n <= kNumShares; ++n) {
      if (n * share < least) continue;
      alternatives.push_back(run(std::max((n - 1) * share, least - 1), n * share - 1) +
                             interruption + after[used + n]);
    }
    after[used] = rules.AnyOf(alternatives);
  }
  return open + after[0];
}

// Pydantic gives addresses a maxLength such as 2083, which no automaton could count. So this writes
// a common form of address that is never that long. It is empty for any other schema.
std::string WriteShortAddress(const Conjunction& schema, EbnfRules& rules) {
  const SchemaTerms formats = schema.All("format");
  const int64_t max = schema.AtMost("maxLength");
  if (formats.size() != 1 || !schema.All("pattern").empty()) return "";
  if (schema.AtLeast("minLength") > 6 || max < 254) return "";
  // xgrammar counts quickly only a negated class that a literal follows.
  const auto run = [](std::string_view others, int64_t low, int64_t high) {
    CodePointRanges ranges = {{'0', '9'}, {'A', 'Z'}, {'a', 'z'}};
    for (const char c : others) ranges.emplace_back(c, c);
    return Cat("[^", EbnfClass(ComplementOf(ranges)).substr(1), "{", low, ",", high, "} ");
  };
  if (*formats[0].json == "uri") {
    const std::string host = run(".-", 1, 100);
    const std::string path = run("._~!$&'()*+,;=:@/?-", 0, max - 109);
    return R"("\"http" "s"? "://" )" +
           rules.AnyOf({host + R"("\"")", Cat(host, R"("/" )", path, R"("\"")")});
  }
  if (*formats[0].json != "email") return "";
  const std::string label = run("", 1, 30) + "\".\" ";
  const std::string last_label = rules.AnyOf({Cat(label, run("", 2, 20), R"("\"")")});
  std::string domain = last_label;
  for (int i = 0; i < 3; ++i) {
    domain = rules.AnyOf({last_label, label + domain, Cat(run("", 1, 30), "\"-\" ", domain)});
  }
  const std::string last_word = rules.AnyOf({Cat(run("_+-", 1, 20), "\"@\" ", domain)});
  std::string address = last_word;
  for (int i = 0; i < 2; ++i)
    address = rules.AnyOf({last_word, Cat(run("_+-", 1, 20), "\".\" ", address)});
  return R"("\"" )" + address;
}

struct NumberBound {
  long double value;  // It holds every 64-bit integer exactly.
  bool exclusive;
};

// The tightest bound from below if `sign` is 1, and from above if it is -1.
std::optional<NumberBound> TightestBound(const Conjunction& schema, int sign) {
  std::optional<NumberBound> bound;
  const auto tighten = [&](const std::string& keyword, bool exclusive) {
    for (const SchemaTerm& term : schema.All(keyword)) {
      const auto value = term.json->get<long double>();
      if (!bound || sign * value >= sign * bound->value) bound = {value, exclusive};
    }
  };
  tighten(sign > 0 ? "minimum" : "maximum", false);
  tighten(sign > 0 ? "exclusiveMinimum" : "exclusiveMaximum", true);
  return bound;
}

bool IsWithinBounds(const Conjunction& schema, long double value) {
  for (const int sign : {1, -1}) {
    const std::optional<NumberBound> bound = TightestBound(schema, sign);
    if (!bound) continue;
    if (value == bound->value ? bound->exclusive : sign * value < sign * bound->value) return false;
  }
  return true;
}

// Refuses bounds that leave only numbers beyond `limit` in magnitude.
absl::Status CheckMagnitude(const Conjunction& schema, double limit) {
  for (const std::string keyword : {"minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"}) {
    for (const SchemaTerm& term : schema.All(keyword)) {
      if ((keyword.ends_with("inimum") ? 1 : -1) * term.json->get<double>() >= limit) {
        return term.Refuse(Cat("its magnitude must be below ", limit));
      }
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> WriteMultiples(const SchemaTerms& steps, std::optional<int64_t> first,
                                           std::optional<int64_t> last, EbnfRules& rules) {
  constexpr int kMaxListed = 1000;
  constexpr int kMaxStep = 100;
  const auto value = steps[0].json->get<double>();
  if (steps.size() > 1 || JsonTypeOf(*steps[0].json) != kJsonInteger || value < 1 || value > 1e15) {
    return steps.back().Refuse("only one positive integer is supported");
  }
  const auto step = static_cast<int64_t>(value);
  if (first && last && *last / step <= *first / step + kMaxListed) {
    std::vector<std::string> multiples;
    for (int64_t n = *first / step * step; n <= *last; n += step) {
      if (n >= *first) multiples.push_back(EbnfLiteral(Cat(n)));
    }
    return rules.AnyOf(multiples);
  }
  if (last || step > kMaxStep || (first && (*first < 0 || *first > step))) {
    return steps[0].Refuse(Cat("it needs bounds with at most ", kMaxListed,
                               " multiples between them, or else a value of at most ", kMaxStep,
                               " and no bound but a minimum from 0 to that value"));
  }
  // There is one rule for each remainder of the digits so far.
  std::vector<std::string> names(step);
  for (std::string& name : names) name = rules.NewName();
  const auto digits = [&](int64_t remainder, int first_digit) {
    std::string body;
    for (int digit = first_digit; digit <= 9; ++digit) {
      body += Cat(body.empty() ? "" : " | ", "\"", digit, "\" ",
                  names[(remainder * 10 + digit) % step]);
    }
    return body;
  };
  for (int64_t i = 0; i < step; ++i)
    rules.Define(names[i], Cat(i == 0 ? "\"\" | " : "", digits(i, 0)));
  const std::string positive = rules.AnyOf({digits(0, 1)});
  return rules.AnyOf({positive, first ? "" : "\"-\" " + positive, first > 0 ? "" : "\"0\""});
}

absl::StatusOr<std::string> WriteInteger(const Conjunction& schema, EbnfRules& rules) {
  constexpr long double kLimit = 9e18;
  KVRELAY_RETURN_IF_ERROR(CheckMagnitude(schema, kLimit));
  std::optional<int64_t> first;
  std::optional<int64_t> last;
  if (const auto low = TightestBound(schema, 1)) {
    first = std::max(low->exclusive ? std::floor(low->value) + 1 : std::ceil(low->value), -kLimit);
  }
  if (const auto high = TightestBound(schema, -1)) {
    last = std::min(high->exclusive ? std::ceil(high->value) - 1 : std::floor(high->value), kLimit);
  }
  if (first && last && *first > *last) return "";
  const SchemaTerms steps = schema.All("multipleOf");
  if (!steps.empty()) return WriteMultiples(steps, first, last, rules);
  if (!first && !last) return "integer";
  return WriteRegex(xgrammar::GenerateRangeRegex(first, last), rules);
}

}  // namespace

std::string WriteKey(const std::string& name, ValueStyle style) {
  if (style != ValueStyle::kBare) return EbnfLiteral(OrderedJson(name).dump() + ":");
  const bool needs_quotes = name.empty() || name.find_first_of("{}[],:<") != name.npos ||
                            absl::StripAsciiWhitespace(name).size() < name.size();
  if (!needs_quotes) return EbnfLiteral(name + ":");
  const std::string quoted = WriteBareValue(name);
  return quoted.empty() ? "" : quoted + R"( ":")";
}

absl::StatusOr<std::string> WriteString(const Conjunction& schema, ValueStyle style,
                                        EbnfRules& rules) {
  RegularLanguage language{.min_length = schema.AtLeast("minLength"),
                           .max_length = schema.AtMost("maxLength")};
  if (language.max_length >= 0 && language.max_length < language.min_length) return "";
  const bool is_json = style == ValueStyle::kJson;
  if (const std::string address = is_json ? WriteShortAddress(schema, rules) : ""; !address.empty())
    return address;
  std::optional<SchemaTerm> last_keyword;
  for (const SchemaTerm& term : schema.All("format")) {
    const auto format = FormatPatterns().find(term.json->get<std::string>());
    if (format == FormatPatterns().end()) {
      return term.Refuse(Cat("the format ", term.json->dump(), " is not known; use a pattern"));
    }
    if (format->second.empty()) continue;
    KVRELAY_RETURN_IF_ERROR(AddPattern(term, format->second, RegexMatch::kWhole, language));
    last_keyword = term;
  }
  for (const SchemaTerm& term : schema.All("pattern")) {
    KVRELAY_RETURN_IF_ERROR(
        AddPattern(term, term.json->get<std::string>(), RegexMatch::kAnywhere, language));
    last_keyword = term;
  }
  const bool is_free = !last_keyword && language.min_length == 0 && language.max_length < 0;
  if (is_free && is_json) return "string";
  // An automaton needs a state for each count, and each costs a pass over the vocabulary.
  constexpr int kMaxCountingStates = 32;
  if (!last_keyword && std::max(language.min_length, language.max_length) > kMaxCountingStates) {
    return WriteLongString(language.min_length, language.max_length, style, rules);
  }
  const bool is_xml = style == ValueStyle::kXmlParameter;
  if (!is_json) {
    // Looking out for the whole closing text would multiply the states of any other condition.
    const char* const whole = is_xml ? "</parameter>" : R"(<\|"\|>)";
    const char* const start = is_xml ? "</" : R"(<\|)";
    KVRELAY_ASSIGN_OR_RETURN(auto closing,
                             ParseRegex(is_free ? whole : start, RegexMatch::kAnywhere));
    language.conditions.push_back({closing[0].node, /*negated=*/true});
  }
  const TextSpelling quoted = is_json ? TextSpelling::kJsonString : TextSpelling::kBareString;
  const auto content =
      WriteAutomaton(language, is_xml ? TextSpelling::kBeforeLineBreak : quoted, rules);
  if (!content.ok())
    return last_keyword ? last_keyword->Refuse(MessageOf(content.status())) : content;
  if (content->empty()) return "";
  return rules.AnyOf({is_xml ? *content + R"( "\n")" : StringOpener(style) + *content});
}

absl::StatusOr<std::string> WriteNumber(const Conjunction& schema, EbnfRules& rules) {
  if ((schema.Types() & kJsonFraction) == 0 || !schema.All("multipleOf").empty()) {
    return WriteInteger(schema, rules);
  }
  const std::optional<NumberBound> low = TightestBound(schema, 1);
  const std::optional<NumberBound> high = TightestBound(schema, -1);
  if (!low && !high) return "number";
  // Below this, a double tells apart all numbers with the six decimals that xgrammar allows.
  KVRELAY_RETURN_IF_ERROR(CheckMagnitude(schema, 1e9));
  constexpr long double kLoosest = 1e15;
  std::optional<double> first;
  std::optional<double> last;
  if (low) first = std::max(low->value, -kLoosest);
  if (high) last = std::min(high->value, kLoosest);
  const std::string pattern = xgrammar::GenerateFloatRangeRegex(first, last, low && low->exclusive,
                                                                high && high->exclusive);
  return pattern == "^()$" ? "" : WriteRegex(pattern, rules);
}

absl::StatusOr<std::string> WriteListedValues(const Conjunction& schema, ValueStyle style,
                                              EbnfRules& rules) {
  const std::vector<OrderedJson> values = *schema.Values();
  std::vector<std::string> literals;
  int types = 0;
  for (const OrderedJson& value : values) {
    types |= JsonTypeOf(value);
    if (value.is_number() && !IsWithinBounds(schema, value.get<long double>())) continue;
    if (value.is_string()) {
      const int64_t length = CountCharacters(value.get_ref<const std::string&>());
      const int64_t max_length = schema.AtMost("maxLength");
      if (length < schema.AtLeast("minLength") || (max_length >= 0 && length > max_length))
        continue;
    }
    const bool is_xml = style == ValueStyle::kXmlParameter;
    const std::string text = is_xml && value.is_string() ? value.get<std::string>() : value.dump();
    literals.push_back(style == ValueStyle::kBare ? WriteBareValue(value)
                                                  : EbnfLiteral(is_xml ? text + '\n' : text));
  }
  for (const std::string& keyword : KeywordsFor(types)) {
    const SchemaTerms terms = schema.All(keyword);
    if (!terms.empty() && !keyword.ends_with("imum") && !keyword.ends_with("Length")) {
      return terms[0].Refuse("it stands beside enum or const; list only the values that meet it");
    }
  }
  return rules.AnyOf(literals);
}

}  // namespace kvrelay
