#include "common/grammar/translate/schema.h"

#include <algorithm>
#include <limits>
#include <map>

#include "common/base/status.h"
#include "common/grammar/translate/automaton.h"
#include "common/grammar/translate/schema_scalars.h"

namespace kvrelay {
namespace {

constexpr char kNumberRules[] = R"ebnf(
integer ::= "0" | [1-9] [0-9]* | "-" [1-9] [0-9]*
number ::= "-"? ("0" | [1-9] [0-9]*) ("." [0-9] [0-9]*)? ([eE] [+-]? [0-9] [0-9]?)?
)ebnf";

constexpr char kJsonRules[] = R"ebnf(
string ::= "\"" string_rest
escape ::= ["\\/bfnrt] | "u" [0-9a-cA-CeEfF] hex hex hex | "u" [dD] [0-7] hex hex
  | "u" [dD] [89abAB] hex hex "\\u" [dD] [c-fC-F] hex hex
hex ::= [0-9a-fA-F]
after_space ::= ["{}\[\]0-9] | "-" | "true" | "false" | "null" | "\x01" space
after_string ::= [,:}\] \n]
)ebnf";

// A lookahead, written (= ...), lets xgrammar rule out at compile time most of the tokens that run
// past the end of a rule. It would otherwise try each of them for every mask.
//
// Ours allow more than can really follow. xgrammar takes a lookahead to be exact if its rule is
// used only once and ends no other rule, as `space` would be in the grammar of an empty object. So
// `after_space` has an alternative that ends with `space`, behind a byte that JSON never has.
void DefineSpaceAndStringRest(bool strings_are_nested, EbnfRules& rules) {
  constexpr int kMaxSpaces = 40;
  constexpr int kMaxTabs = 10;
  std::string space = R"("" | " " | "\n")";
  for (int n = 1; n <= kMaxSpaces; ++n) space += " | " + EbnfLiteral('\n' + std::string(n, ' '));
  for (int n = 1; n <= kMaxTabs; ++n) space += " | " + EbnfLiteral('\n' + std::string(n, '\t'));
  rules.Define("space", space + " (= after_space)");
  rules.Define("string_rest", Cat(R"("\"" | [^"\\\x00-\x1f] string_rest | "\\" escape string_rest)",
                                  strings_are_nested ? " (= after_string)" : ""));
}

// A repetition of `item`, where a negative `max` is no limit.
std::string Repeated(const std::string& item, int64_t min, int64_t max) {
  if (max == 0) return R"("")";
  return Cat("(", item, "){", std::max<int64_t>(min, 0), ",", max < 0 ? "" : Cat(max), "}");
}

// The expression for a key that is none of `names`.
absl::StatusOr<std::string> WriteOtherKey(const std::vector<std::string>& names, ValueStyle style,
                                          EbnfRules& rules) {
  RegexNode any_name{.kind = RegexNode::Kind::kChoice};
  for (const std::string& name : names) {
    RegexNode& sequence = any_name.children.emplace_back();
    for (const char32_t c : ToCodePoints(name)) {
      sequence.children.push_back({.kind = RegexNode::Kind::kCharacter, .ranges = {{c, c}}});
    }
  }
  RegularLanguage language;
  if (style == ValueStyle::kBare) {
    KVRELAY_ASSIGN_OR_RETURN(language.conditions,
                             ParseRegex("[A-Za-z0-9_.$-]+", RegexMatch::kWhole));
  }
  if (!names.empty()) language.conditions.push_back({std::move(any_name), /*negated=*/true});
  if (style == ValueStyle::kBare) return WriteAutomaton(language, TextSpelling::kPlain, rules);
  KVRELAY_ASSIGN_OR_RETURN(const std::string key,
                           WriteAutomaton(language, TextSpelling::kJsonString, rules));
  return R"("\"" )" + key;
}

// Each Write method returns an expression, which is empty if no value meets the schema.
class SchemaWriter {
 public:
  // In the style kXmlParameter, the root is a list of parameters whose values have that style.
  SchemaWriter(SchemaTerm root, ValueStyle style)
      : root_(std::move(root)),
        is_xml_(style == ValueStyle::kXmlParameter),
        style_(is_xml_ ? ValueStyle::kJson : style) {}

  absl::StatusOr<std::string> WriteGrammar() {
    Conjunction schema;
    KVRELAY_RETURN_IF_ERROR(schema.Add(root_, root_));
    KVRELAY_ASSIGN_OR_RETURN(const std::string value,
                             is_xml_ ? WriteXmlParameters(schema) : Write({}, schema));
    if (value.empty()) return InvalidArgument("no value can be written that meets ", root_.path);
    rules_.Define("root", value);
    if (style_ == ValueStyle::kBare) return Cat(rules_.text(), kNumberRules, "space ::= \"\"\n");
    DefineSpaceAndStringRest(is_xml_ || (schema.Types() & kJsonString) == 0, rules_);
    return Cat(rules_.text(), kNumberRules, kJsonRules);
  }

 private:
  static constexpr int kMaxDepth = 256;

  struct Written {
    std::string expression;
    bool in_progress = true;
    bool recursive = false;
  };

  // Writes the values that meet both `terms` and `schema`.
  absl::StatusOr<std::string> Write(const SchemaTerms& terms, Conjunction schema = {}) {
    return Write(terms, std::move(schema), style_);
  }

  absl::StatusOr<std::string> Write(const SchemaTerms& terms, Conjunction schema,
                                    ValueStyle style) {
    for (const SchemaTerm& term : terms) KVRELAY_RETURN_IF_ERROR(schema.Add(term, root_));
    std::set<const OrderedJson*> key;
    for (const SchemaTerm& term : schema.schemas) key.insert(term.json);
    for (const SchemaTerm& term : schema.unions) key.insert(term.json);
    const auto [entry, is_new] = written_.try_emplace({key, style});
    Written& written = entry->second;
    if (!is_new) {
      written.recursive |= written.in_progress;
      return written.expression;
    }
    if (++depth_ > kMaxDepth) {
      return InvalidArgument("schemas and references nest more than ", kMaxDepth, " levels deep");
    }
    written.expression = rules_.NewName();
    KVRELAY_ASSIGN_OR_RETURN(const std::string body, schema.unions.empty()
                                                         ? WriteTypes(schema, style)
                                                         : WriteUnion(schema, style));
    --depth_;
    written.in_progress = false;
    if (!written.recursive) return written.expression = body;
    if (body.empty())
      return InvalidArgument("a recursive part of ", root_.path, " allows no value");
    rules_.Define(written.expression, body);
    return written.expression;
  }

  absl::StatusOr<std::string> WriteUnion(Conjunction schema, ValueStyle style) {
    const SchemaTerm list = schema.unions.back();
    schema.unions.pop_back();
    std::vector<Conjunction> arms(list.json->size(), schema);
    std::vector<std::string> alternatives;
    for (size_t i = 0; i < arms.size(); ++i) {
      KVRELAY_RETURN_IF_ERROR(arms[i].Add(list.At(i), root_));
      for (size_t j = 0; j < i && list.path.ends_with("/oneOf"); ++j) {
        if (AreDisjoint(arms[i], arms[j], root_)) continue;
        return list.Refuse(Cat("a value might meet both its schemas ", j, " and ", i,
                               "; use anyOf, or tell them apart by a required const"));
      }
      KVRELAY_ASSIGN_OR_RETURN(alternatives.emplace_back(), Write({}, arms[i], style));
    }
    return rules_.AnyOf(alternatives);
  }

  absl::StatusOr<std::string> WriteTypes(const Conjunction& schema, ValueStyle style) {
    if (schema.Values()) return WriteListedValues(schema, style, rules_);
    const int types = schema.Types();
    std::vector<std::string> all;
    if (types & kJsonNull) all.emplace_back(R"("null")");
    if (types & kJsonBoolean) all.emplace_back(R"("true" | "false")");
    if (types & kJsonInteger) {
      KVRELAY_ASSIGN_OR_RETURN(all.emplace_back(), WriteNumber(schema, rules_));
    }

    if (types & kJsonArray) {
      KVRELAY_ASSIGN_OR_RETURN(all.emplace_back(), WriteArray(schema));
    }
    if (types & kJsonObject) {
      KVRELAY_ASSIGN_OR_RETURN(all.emplace_back(), WriteObject(schema));
    }
    if (style == ValueStyle::kXmlParameter) {
      const std::string json = rules_.AnyOf(all);
      all = {json.empty() ? "" : json + R"( "\n")"};
    }
    if (types & kJsonString) {
      KVRELAY_ASSIGN_OR_RETURN(all.emplace_back(), WriteStringOnce(schema, style));
    }
    return rules_.AnyOf(all);
  }

  // A string's rules are the costliest to compile, and schemas often repeat their keywords.
  absl::StatusOr<std::string> WriteStringOnce(const Conjunction& schema, ValueStyle style) {
    std::string key = Cat(static_cast<int>(style));
    for (const std::string& keyword : KeywordsFor(kJsonString)) {
      for (const SchemaTerm& term : schema.All(keyword)) key += keyword + term.json->dump();
    }
    if (!strings_.contains(key)) {
      KVRELAY_ASSIGN_OR_RETURN(strings_[key], WriteString(schema, style, rules_));
    }
    return strings_[key];
  }

  absl::StatusOr<std::string> WriteArray(const Conjunction& schema) {
    const int64_t min = schema.AtLeast("minItems");
    const int64_t max = schema.AtMost("maxItems");
    if (max >= 0 && max < min) return "";
    for (const SchemaTerm& term : schema.All("uniqueItems")) {
      if (*term.json == true && max != 0 && max != 1)
        return term.Refuse("no grammar can express it");
    }
    // The first item is written apart even without a tuple, because no comma comes before it.
    int64_t num_apart = 1;
    for (const char* keyword : {"prefixItems", "items"}) {
      for (const SchemaTerm& term : schema.All(keyword)) {
        if (term.json->is_array()) num_apart = std::max<int64_t>(num_apart, term.json->size());
      }
    }
    if (max >= 0) num_apart = std::min(num_apart, max);

    const std::string close = R"(space "]")";
    std::string rest = num_apart >= min ? close : "";  // What follows the items so far.
    if (num_apart != max) {
      KVRELAY_ASSIGN_OR_RETURN(const std::string item, Write(schema.OfItem(num_apart)));
      if (!item.empty()) {
        rest =
            Cat(Repeated(R"("," space )" + item, min - num_apart, max < 0 ? -1 : max - num_apart),
                " ", close);
      }
    }
    for (int64_t i = num_apart - 1; i >= 0; --i) {
      KVRELAY_ASSIGN_OR_RETURN(const std::string item, Write(schema.OfItem(i)));
      const bool can_go_on = !item.empty() && !rest.empty();
      rest = rules_.AnyOf({can_go_on ? Cat(i > 0 ? R"("," )" : "", "space ", item, " ", rest) : "",
                           i >= min ? close : ""});
    }
    return rest.empty() ? "" : R"("[" )" + rest;
  }

  // The properties that the schema names, in its order.
  static std::vector<std::string> NamesIn(const Conjunction& schema) {
    std::vector<std::string> names;
    std::set<std::string> seen;
    for (const SchemaTerm& term : schema.All("properties")) {
      for (const auto& item : term.json->items()) {
        if (seen.insert(item.key()).second) names.push_back(item.key());
      }
    }
    for (const SchemaTerm& term : schema.All("required")) {
      for (const OrderedJson& name : *term.json) {
        if (seen.insert(name.get<std::string>()).second) names.push_back(name.get<std::string>());
      }
    }
    return names;
  }

  // Writes one property that is not among `names`. A schema that lists properties gets others only
  // if it asks for them, since a model would otherwise invent some.
  absl::StatusOr<std::string> WriteOtherProperty(const Conjunction& schema,
                                                 const std::vector<std::string>& names) {
    const SchemaTerms others = schema.All("additionalProperties");
    Conjunction keys;
    bool are_keys_constrained = false;
    for (const SchemaTerm& term : schema.All("propertyNames")) {
      KVRELAY_RETURN_IF_ERROR(keys.Add(term, root_));
      const bool constrains = *term.json != true && *term.json != any_string_;
      if (constrains && !names.empty()) return term.Refuse("it stands beside named properties");
      are_keys_constrained |= constrains;
    }
    if (others.empty() && !schema.All("properties").empty()) return "";
    KVRELAY_ASSIGN_OR_RETURN(const std::string value, Write(others));
    if (value.empty()) return "";
    // A bare key may be quoted too, and must be if the schema says what it holds.
    const bool is_string = style_ == ValueStyle::kBare ? are_keys_constrained : names.empty();
    KVRELAY_ASSIGN_OR_RETURN(const std::string key, is_string
                                                        ? Write({{&any_string_, root_.path}}, keys)
                                                        : WriteOtherKey(names, style_, rules_));
    return key.empty() ? "" : Cat(key, R"( ":" space )", value);
  }

  absl::StatusOr<std::string> WriteObject(const Conjunction& schema) {
    const std::vector<std::string> names = NamesIn(schema);
    const std::set<std::string> required = schema.Required();
    const int64_t min = schema.AtLeast("minProperties");
    const int64_t max = schema.AtMost("maxProperties");
    // A grammar cannot keep a key from being written twice, so it cannot count distinct keys.
    if (min > std::max<int64_t>(1, std::ssize(required))) {
      return schema.All("minProperties")[0].Refuse("it exceeds 1 and the number required");
    }
    if (max >= 0 && max < std::ssize(names)) {
      return schema.All("maxProperties")[0].Refuse("it is below the number of named properties");
    }

    // The rules are built from the last property backwards. `members` begins with one of the
    // properties so far and runs to the closing brace. `rest()` is what follows an earlier
    // property.
    const std::string close = R"(space "}")";
    std::string members;
    bool may_close = true;
    const auto rest = [&] {
      return rules_.AnyOf(
          {may_close ? close : "", members.empty() ? "" : R"("," space )" + members});
    };
    KVRELAY_ASSIGN_OR_RETURN(const std::string other, WriteOtherProperty(schema, names));
    if (const int64_t room = max < 0 ? -1 : max - std::ssize(names); !other.empty() && room != 0) {
      members = rules_.AnyOf(
          {Cat(other, " ", Repeated(R"("," space )" + other, 0, room - 1), " ", close)});
    }
    for (auto name = names.rbegin(); name != names.rend(); ++name) {
      KVRELAY_ASSIGN_OR_RETURN(const std::string value, Write(schema.OfProperty(*name)));
      const bool optional = !required.contains(*name);
      const std::string key = WriteKey(*name, style_);
      if (key.empty() || value.empty()) {
        if (optional) continue;
        return "";
      }
      const std::string member = Cat(key, " space ", value, " ", rest());
      members = rules_.AnyOf({member, optional ? members : ""});
      may_close = may_close && optional;
    }
    return rules_.AnyOf({may_close && min == 0 ? R"("{" )" + close : "",
                         members.empty() ? "" : R"("{" space )" + members});
  }

  absl::StatusOr<std::string> WriteXmlParameters(const Conjunction& schema) {
    SchemaTerms refused = schema.unions;
    for (const char* keyword :
         {"enum", "const", "minProperties", "maxProperties", "propertyNames"}) {
      for (const SchemaTerm& term : schema.All(keyword)) refused.push_back(term);
    }
    if (!refused.empty()) return refused[0].Refuse("the parameters are not written as JSON");
    if ((schema.Types() & kJsonObject) == 0) return "";
    const auto parameter = [](const std::string& name, const std::string& value) {
      return Cat(R"(("<parameter=" )", name, R"( ">\n" )", value, R"( "</parameter>\n"))");
    };
    const std::vector<std::string> names = NamesIn(schema);
    const std::set<std::string> required = schema.Required();
    std::string all = R"("")";
    for (const std::string& name : names) {
      KVRELAY_ASSIGN_OR_RETURN(const std::string value,
                               Write(schema.OfProperty(name), {}, ValueStyle::kXmlParameter));
      if (value.empty() && required.contains(name)) return "";
      if (value.empty()) continue;
      all += Cat(" ", parameter(EbnfLiteral(name), value), required.contains(name) ? "" : "?");
    }
    if (!names.empty() || !schema.All("properties").empty()) return all;
    KVRELAY_ASSIGN_OR_RETURN(const std::string value, Write(schema.All("additionalProperties"), {},
                                                            ValueStyle::kXmlParameter));
    return value.empty() ? all : parameter(R"([^<>\n] [^<>\n]*)", value) + "*";
  }

  const SchemaTerm root_;
  const bool is_xml_;
  const ValueStyle style_;  // Of all values but XML parameters.
  const OrderedJson any_string_ = OrderedJson::object({{"type", "string"}});
  EbnfRules rules_;
  std::map<std::pair<std::set<const OrderedJson*>, ValueStyle>, Written> written_;
  std::map<std::string, std::string> strings_;
  int depth_ = 0;
};

}  // namespace

absl::StatusOr<std::string> SchemaToEbnf(const OrderedJson& schema, const std::string& path) {
  return SchemaWriter({&schema, path}, ValueStyle::kJson).WriteGrammar();
}

absl::StatusOr<std::string> XmlParametersToEbnf(const OrderedJson& schema,
                                                const std::string& path) {
  return SchemaWriter({&schema, path}, ValueStyle::kXmlParameter).WriteGrammar();
}

absl::StatusOr<std::string> BareValueToEbnf(const OrderedJson& schema, const std::string& path,
                                            const std::string& quote) {
  KVRELAY_ASSIGN_OR_RETURN(const std::string rules,
                           SchemaWriter({&schema, path}, ValueStyle::kBare).WriteGrammar());
  return Cat(rules, "quote ::= ", quote, "\n");
}

}  // namespace kvrelay
