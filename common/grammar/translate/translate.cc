#include "common/grammar/translate/translate.h"

#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>

#include <set>
#include <vector>

#include "common/base/json.h"
#include "common/base/status.h"
#include "common/grammar/translate/automaton.h"
#include "common/grammar/translate/schema.h"

namespace kvrelay {
namespace {

absl::StatusOr<std::string> RegexToEbnf(std::string_view pattern, TextSpelling spelling) {
  EbnfRules rules;
  KVRELAY_ASSIGN_OR_RETURN(const std::string start, WriteRegex(pattern, rules, spelling));
  if (start.empty()) return InvalidArgument("no text matches it");
  rules.Define("root", start);
  return rules.text();
}

absl::StatusOr<std::string> ChoicesToEbnf(const std::vector<std::string>& choices) {
  if (choices.empty()) return InvalidArgument("it needs at least one");
  std::vector<std::string> literals;
  for (const std::string& choice : choices) literals.push_back(EbnfLiteral(choice));
  return Cat("root ::= ", absl::StrJoin(literals, " | "), "\n");
}

// JSON text in which strings keep their bytes, even those that are not UTF-8.
std::string DumpBytes(const OrderedJson& json) {
  if (json.is_string()) {
    std::string text = "\"";
    for (const unsigned char c : json.get_ref<const std::string&>()) {
      const bool plain = c >= ' ' && c != '"' && c != '\\';
      text += plain ? std::string(1, c) : Cat("\\u", absl::Hex(c, absl::kZeroPad4));
    }
    return text + '"';
  }
  if (!json.is_structured()) return json.dump();
  std::vector<std::string> items;
  for (const auto& item : json.items()) {
    items.push_back((json.is_object() ? DumpBytes(item.key()) + ":" : "") +
                    DumpBytes(item.value()));
  }
  return Cat(json.is_object() ? "{" : "[", absl::StrJoin(items, ","), json.is_object() ? "}" : "]");
}

absl::StatusOr<std::string> StyledSchemaToEbnf(OrderedJson& part, const std::string& path,
                                               const SpecialTokens& specials) {
  const OrderedJson style = part["style"];
  if (style == "qwen_xml") return XmlParametersToEbnf(part["json_schema"], path);
  if (style != "gemma4") return SchemaToEbnf(part["json_schema"], path);
  const auto special = specials.ids.find(kBareQuote);
  return BareValueToEbnf(part["json_schema"], path,
                         special == specials.ids.end() ? EbnfLiteral(kBareQuote)
                                                       : Cat("Token(", special->second, ")"));
}

// Replaces a part that holds a JSON schema or a regular expression with one that holds a grammar.
// A schema may have two members that xgrammar lacks: a `label` that names it in errors, and a
// `fallback` part for when it cannot be enforced.
absl::Status ReplaceWithGrammar(OrderedJson& part, const std::string& path,
                                const SpecialTokens& specials) {
  absl::StatusOr<std::string> ebnf;
  if (part["type"] == "regex") {
    if (!part["pattern"].is_string()) return InvalidArgument(path, " needs a pattern");
    ebnf = RegexToEbnf(part["pattern"].get<std::string>(), TextSpelling::kPlain);
    KVRELAY_RETURN_IF_ERROR(Annotate(ebnf.status(), path));
  } else {
    for (const auto& item : part.items()) {
      if (item.key() == "type" || item.key() == "json_schema" || item.value().is_null()) continue;
      if (item.key() == "label" || item.key() == "fallback") continue;
      if (item.value() == "qwen_xml" || item.value() == "gemma4") continue;
      if (item.value() == "json" || item.value() == false)
        continue;  // The default style and order.
      return InvalidArgument("\"", item.key(), "\" at ", path, " is not supported");
    }
    const bool has_label = part["label"].is_string();
    ebnf = StyledSchemaToEbnf(part, has_label ? "#" : path + "/json_schema", specials);
    KVRELAY_RETURN_IF_ERROR(has_label ? Annotate(ebnf.status(), part["label"].get<std::string>())
                                      : ebnf.status());
  }
  part = OrderedJson::object({{"type", "grammar"}, {"grammar", *ebnf}});
  return absl::OkStatus();
}

absl::Status RespellSpecials(OrderedJson& string, const std::string& path,
                             const SpecialTokens& specials) {
  auto& text = string.get_ref<std::string&>();
  for (const auto& [special, spelling] : specials.spellings) {
    if (!spelling.empty() || text.find(special) == std::string::npos) continue;
    // Excluding an end token changes nothing, as it comes only where the tag is complete.
    if (path.find("/excludes/") != std::string::npos) return absl::OkStatus();
    return InvalidArgument(path, " names the end token ", special, "; leave it out");
  }
  text = absl::StrReplaceAll(text, specials.spellings);
  return absl::OkStatus();
}

// Rewrites the older form of a tag, a list of `structures` with `triggers`, which vLLM still takes.
// The result is a format, so it can also stand inside a chat's tag.
absl::Status ModernizeTag(OrderedJson& tag) {
  OrderedJson tags = OrderedJson::array();
  for (OrderedJson& old : tag["structures"]) {
    if (!old.is_object()) return InvalidArgument("each of its structures must be an object");
    const auto content =
        OrderedJson::object({{"type", "json_schema"}, {"json_schema", old["schema"]}});
    tags.push_back(
        OrderedJson::object({{"begin", old["begin"]}, {"content", content}, {"end", old["end"]}}));
  }
  tag = OrderedJson::object(
      {{"type", "triggered_tags"}, {"triggers", tag["triggers"]}, {"tags", tags}});
  return absl::OkStatus();
}

absl::Status RewriteTagPart(OrderedJson& part, const std::string& path,
                            const SpecialTokens& specials) {
  if (part.is_string()) return RespellSpecials(part, path, specials);
  if (!part.is_structured()) return absl::OkStatus();
  if (part.contains("structures")) KVRELAY_RETURN_IF_ERROR(ModernizeTag(part));
  const OrderedJson type = part.is_object() ? part.value("type", OrderedJson("tag")) : "tag";
  if (type == "json_schema" || type == "regex") {
    absl::Status status = ReplaceWithGrammar(part, path, specials);
    if (status.ok() || !part["fallback"].is_object()) return status;
    OrderedJson fallback = std::move(part["fallback"]);
    part = std::move(fallback);
    return RewriteTagPart(part, path + "/fallback", specials);
  }
  static const std::set<OrderedJson> types = {"any_text",
                                              "const_string",
                                              "dispatch",
                                              "grammar",
                                              "optional",
                                              "or",
                                              "plus",
                                              "repeat",
                                              "sequence",
                                              "star",
                                              "structural_tag",
                                              "tag",
                                              "tags_with_separator",
                                              "triggered_tags"};
  if (!types.contains(type)) {
    return InvalidArgument("the type ", type.dump(), " at ", path, " is not supported");
  }
  if (type == "grammar") return absl::OkStatus();
  for (const auto& item : part.items()) {
    // Without a type, xgrammar would guess one. A budget would make a mask depend on earlier masks.
    const bool refused = item.key() == "json_schema" || item.key() == "pattern" ||
                         item.key() == "max_tokens" || item.key() == "max_chars";
    if (refused && !item.value().is_null()) {
      return InvalidArgument("\"", item.key(), "\" at ", path, " is not supported");
    }
    if (item.key() == "type") continue;
    KVRELAY_RETURN_IF_ERROR(RewriteTagPart(item.value(), Cat(path, "/", item.key()), specials));
  }
  if (type == "any_text") {
    // xgrammar lets such text hold any bytes, and so special tokens, only if it excludes something.
    // No token has this byte.
    OrderedJson& excludes = part["excludes"];
    if (excludes.is_null() || excludes.is_array()) excludes.push_back("\xFE");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::string> TranslateConstraint(const Constraint& constraint,
                                                const SpecialTokens& specials) {
  if (constraint.kind == Constraint::Kind::kGrammar) return constraint.text;
  if (constraint.kind == Constraint::Kind::kRegex) {
    return RegexToEbnf(constraint.text, TextSpelling::kWholeAnswer);
  }
  if (constraint.kind == Constraint::Kind::kChoice) return ChoicesToEbnf(constraint.choices);
  KVRELAY_ASSIGN_OR_RETURN(OrderedJson json, ParseOrderedJson(constraint.text));
  if (constraint.kind == Constraint::Kind::kJsonSchema) return SchemaToEbnf(json, "#");
  if (json.contains("structures")) {
    json = OrderedJson::object({{"type", "structural_tag"}, {"format", json}});
  }
  KVRELAY_RETURN_IF_ERROR(RewriteTagPart(json, "#", specials));
  return DumpBytes(json);
}

}  // namespace kvrelay
