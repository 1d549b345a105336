#include "common/chat/xml_grammar.h"

#include <algorithm>
#include <initializer_list>
#include <set>
#include <string>
#include <vector>

#include "common/base/json.h"

namespace kvrelay::chat {
namespace {

constexpr std::string_view kAnnotations[] = {"$comment",    "$schema",  "default", "deprecated",
                                             "description", "examples", "title"};

Rule AnyXmlValue() { return AnyTextWithout({JsonString("</parameter>")}); }

Rule XmlParameter(const Rule& key, const Rule& value) {
  return InOrder({Exactly("<parameter="), key, Exactly(">\n"), value, Exactly("\n</parameter>\n")});
}

absl::Status RefuseOtherKeywords(const OrderedJson& schema,
                                 std::initializer_list<std::string_view> known) {
  for (const auto& member : schema.items()) {
    if (std::ranges::count(known, member.key()) + std::ranges::count(kAnnotations, member.key()) ==
        0) {
      return InvalidArgument("the keyword '", member.key(),
                             "' cannot be enforced on XML parameters");
    }
  }
  return absl::OkStatus();
}

// Writes the rules for the values of one tool's parameters.
class XmlValueRules {
 public:
  explicit XmlValueRules(const OrderedJson& root) : root_(root) {}

  absl::StatusOr<Rule> Write(const OrderedJson& schema, int depth = 0) {
    constexpr int kMaxDepth = 8;
    constexpr size_t kMaxBytes = 1 << 20;  // Each JSON value has its own copy of the definitions.
    if (depth > kMaxDepth || num_bytes_ > kMaxBytes) {
      return InvalidArgument("its schema is too large or too deep for XML parameters");
    }
    if (schema == true) return AnyXmlValue();
    if (!schema.is_object()) return InvalidArgument("a parameter's schema must be an object");
    num_bytes_ += schema.dump().size();
    const OrderedJson type = schema.value("type", OrderedJson());
    if (type.is_string() && type != "string") return AsJson(schema);
    if (schema.contains("$ref")) {
      KVRELAY_RETURN_IF_ERROR(RefuseOtherKeywords(schema, {"$ref"}));
      KVRELAY_ASSIGN_OR_RETURN(const OrderedJson* target, Resolve(schema.at("$ref")));
      return Write(*target, depth + 1);
    }
    if (schema.contains("enum") || schema.contains("const")) return Listed(schema);
    OrderedJson options = schema.value("anyOf", OrderedJson::array());
    if (schema.contains("anyOf")) {
      KVRELAY_RETURN_IF_ERROR(RefuseOtherKeywords(schema, {"anyOf"}));
    } else if (type.is_array()) {
      for (const OrderedJson& name : type) {
        options.push_back(name == "null" ? OrderedJson::object() : schema);
        options.back()["type"] = name;
      }
    } else {
      KVRELAY_RETURN_IF_ERROR(RefuseOtherKeywords(schema, {"type"}));
      return AnyXmlValue();
    }
    std::vector<Rule> rules;
    for (const OrderedJson& option : options) {
      KVRELAY_ASSIGN_OR_RETURN(rules.emplace_back(), Write(option, depth + 1));
    }
    return OneOf(rules);
  }

 private:
  absl::StatusOr<const OrderedJson*> Resolve(const OrderedJson& reference) const {
    const std::string path = reference.is_string() ? reference.get<std::string>() : "";
    for (const char* section : {"$defs", "definitions"}) {
      const std::string prefix = Cat("#/", section, "/");
      if (!path.starts_with(prefix) || !root_.contains(section)) continue;
      const auto target = root_.at(section).find(path.substr(prefix.size()));
      if (target != root_.at(section).end()) return &*target;
    }
    return InvalidArgument("the $ref ", reference.dump(),
                           " is not one of the schema's definitions");
  }

  // The value's schema becomes a document of its own, so it can refer only to definitions.
  absl::StatusOr<Rule> AsJson(OrderedJson schema) {
    if (schema.dump().find("\"$ref\"") != std::string::npos) {
      for (const char* section : {"$defs", "definitions"}) {
        if (root_.contains(section)) schema[section] = root_.at(section);
      }
    }
    const std::string text = schema.dump();
    num_bytes_ += text.size();
    for (const char* outside : {R"("$ref":"#")", R"("$ref":"#/properties)"}) {
      if (text.find(outside) != text.npos) {
        return InvalidArgument(
            "a $ref in an XML parameter must name one of the schema's definitions");
      }
    }
    return MakeRule("json_schema", "json_schema", text);
  }

  static absl::StatusOr<Rule> Listed(const OrderedJson& schema) {
    const char* const keyword = schema.contains("const") ? "const" : "enum";
    KVRELAY_RETURN_IF_ERROR(RefuseOtherKeywords(schema, {keyword, "type"}));
    std::vector<Rule> rules;
    for (const OrderedJson& value :
         schema.contains("const") ? OrderedJson::array({schema.at("const")}) : schema.at("enum")) {
      rules.push_back(Exactly(value.is_string() ? value.get<std::string>() : value.dump()));
    }
    return OneOf(rules);
  }

  const OrderedJson& root_;
  size_t num_bytes_ = 0;
};

}  // namespace

Rule AnyXmlArguments() {
  return MakeRule("star", "content", XmlParameter(Matching("[^<>\\n]+"), AnyXmlValue()));
}

absl::StatusOr<Rule> XmlArguments(std::string_view schema_json) {
  KVRELAY_ASSIGN_OR_RETURN(const OrderedJson schema, ParseOrderedJson(schema_json));
  KVRELAY_RETURN_IF_ERROR(RefuseOtherKeywords(
      schema, {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}));
  std::set<OrderedJson> required;
  for (const OrderedJson& name : schema.value("required", OrderedJson())) required.insert(name);
  const OrderedJson properties = schema.value("properties", OrderedJson::object());
  XmlValueRules values(schema);
  std::vector<Rule> rules;
  for (const auto& property : properties.items()) {
    const absl::StatusOr<Rule> value = values.Write(property.value());
    if (!value.ok()) return Annotate(value.status(), Cat("parameter '", property.key(), "'"));
    const Rule rule = XmlParameter(Exactly(property.key()), *value);
    rules.push_back(required.erase(OrderedJson(property.key())) > 0 ? rule : Maybe(rule));
  }
  if (!required.empty()) {
    return InvalidArgument("the required parameter ", required.begin()->dump(),
                           " is not among its properties");
  }
  if (!rules.empty()) return InOrder(rules);
  const bool takes_any = !schema.contains("properties") &&
                         schema.value("additionalProperties", OrderedJson(true)) == true;
  return takes_any ? AnyXmlArguments() : Exactly("");
}

}  // namespace kvrelay::chat
