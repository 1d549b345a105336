#include "common/grammar/translate/schema_terms.h"

#include <absl/strings/escaping.h>
#include <absl/strings/str_replace.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "common/base/status.h"

namespace kvrelay {
namespace {

constexpr int kJsonNumber = kJsonInteger | kJsonFraction;
constexpr int kJsonSchema = kJsonObject | kJsonBoolean;

struct KeywordTypes {
  int constrains;  // The types of value that the keyword applies to, or 0 if it is for all.
  int takes;       // The types that its own value may have.
};

const std::map<std::string, KeywordTypes>& EnforcedKeywords() {
  static const std::map<std::string, KeywordTypes> keywords = {
      {"$ref", {0, kJsonString}},
      {"allOf", {0, kJsonArray}},
      {"anyOf", {0, kJsonArray}},
      {"oneOf", {0, kJsonArray}},
      {"type", {0, kJsonString | kJsonArray}},
      {"enum", {0, kJsonArray}},
      {"const", {0, kEveryJsonType}},
      {"minimum", {kJsonNumber, kJsonNumber}},
      {"maximum", {kJsonNumber, kJsonNumber}},
      {"exclusiveMinimum", {kJsonNumber, kJsonNumber}},
      {"exclusiveMaximum", {kJsonNumber, kJsonNumber}},
      {"multipleOf", {kJsonNumber, kJsonNumber}},
      {"minLength", {kJsonString, kJsonInteger}},
      {"maxLength", {kJsonString, kJsonInteger}},
      {"pattern", {kJsonString, kJsonString}},
      {"format", {kJsonString, kJsonString}},
      {"items", {kJsonArray, kJsonSchema | kJsonArray}},
      {"prefixItems", {kJsonArray, kJsonArray}},
      {"additionalItems", {kJsonArray, kJsonSchema}},
      {"minItems", {kJsonArray, kJsonInteger}},
      {"maxItems", {kJsonArray, kJsonInteger}},
      {"uniqueItems", {kJsonArray, kJsonBoolean}},
      {"properties", {kJsonObject, kJsonObject}},
      {"required", {kJsonObject, kJsonArray}},
      {"additionalProperties", {kJsonObject, kJsonSchema}},
      {"propertyNames", {kJsonObject, kJsonSchema}},
      {"minProperties", {kJsonObject, kJsonInteger}},
      {"maxProperties", {kJsonObject, kJsonInteger}},
  };
  return keywords;
}

bool IsRefusedKeyword(const std::string& keyword) {
  static const std::set<std::string> keywords = {"$dynamicRef",
                                                 "$recursiveRef",
                                                 "contains",
                                                 "dependencies",
                                                 "dependentRequired",
                                                 "dependentSchemas",
                                                 "if",
                                                 "not",
                                                 "patternProperties",
                                                 "unevaluatedItems",
                                                 "unevaluatedProperties"};
  return keywords.contains(keyword);
}

// Returns 0 if `names` is not a type's name or a list of them.
int TypesNamed(const OrderedJson& names) {
  static const std::map<std::string, int> types = {
      {"null", kJsonNull},     {"boolean", kJsonBoolean}, {"integer", kJsonInteger},
      {"number", kJsonNumber}, {"string", kJsonString},   {"array", kJsonArray},
      {"object", kJsonObject}};
  int result = 0;
  for (const OrderedJson& name : names) {  // A string iterates over itself.
    const auto type = name.is_string() ? types.find(name.get<std::string>()) : types.end();
    if (type == types.end()) return 0;
    result |= type->second;
  }
  return result;
}

absl::Status CheckKeyword(const std::string& keyword, const SchemaTerm& term, int takes) {
  const OrderedJson& value = *term.json;
  if ((JsonTypeOf(value) & takes) == 0) return term.Refuse("its value has the wrong type");
  if (takes == kJsonInteger && value.get<double>() < 0) return term.Refuse("it is negative");
  if (keyword == "type" && TypesNamed(value) == 0) return term.Refuse("it names no JSON type");
  const auto is_string = [](const OrderedJson& name) { return name.is_string(); };
  if (keyword == "required" && !std::all_of(value.begin(), value.end(), is_string)) {
    return term.Refuse("it must list strings");
  }
  return absl::OkStatus();
}

absl::StatusOr<SchemaTerm> FollowReference(const SchemaTerm& reference, const SchemaTerm& root) {
  const auto uri = reference.json->get<std::string>();
  std::string pointer;
  // C's escapes serve to undo percent-encoding, whose digits are always two.
  for (size_t i = 1; i < uri.size(); ++i) {
    std::string byte(1, uri[i]);
    if (uri[i] == '%' && absl::CUnescape("\\x" + uri.substr(i + 1, 2), &byte)) i += 2;
    pointer += byte;
  }
  try {
    if (uri.starts_with('#')) {
      return SchemaTerm{&root.json->at(OrderedJson::json_pointer(pointer)), root.path + pointer};
    }
  } catch (const OrderedJson::exception&) {
    // The refusal below covers a malformed pointer and one that leads nowhere.
  }
  return reference.Refuse("it must point into this schema, as #/$defs/Name does");
}

// Equality as JSON Schema has it, in which the order of properties does not count.
bool ListsValue(const OrderedJson& list, const OrderedJson& value) {
  return std::any_of(list.begin(), list.end(), [&](const OrderedJson& item) {
    return value.is_structured() ? Json::parse(item.dump()) == Json::parse(value.dump())
                                 : item == value;
  });
}

absl::Status AddTerm(const SchemaTerm& term, const SchemaTerm& root, int depth, Conjunction& all) {
  if (depth > kMaxJsonDepth) {
    return term.Refuse(Cat("$ref and allOf form a cycle or a chain longer than ", kMaxJsonDepth));
  }
  if ((JsonTypeOf(*term.json) & kJsonSchema) == 0) {
    return term.Refuse("a schema must be an object or a boolean");
  }
  const auto add_once = [](SchemaTerms& terms, const SchemaTerm& added) {
    const auto same = [&](const SchemaTerm& other) { return other.json == added.json; };
    if (std::none_of(terms.begin(), terms.end(), same)) terms.push_back(added);
  };
  if (term.json->is_boolean()) {
    if (!term.json->get<bool>()) add_once(all.schemas, term);
    return absl::OkStatus();
  }
  for (const auto& item : term.json->items()) {
    const std::string& keyword = item.key();
    const SchemaTerm value = *term.Find(keyword);
    if (IsRefusedKeyword(keyword)) return value.Refuse("no grammar here can express it");
    if (keyword == "$id" && term.json != root.json &&
        term.json->dump().find("\"$ref\"") != std::string::npos) {
      return value.Refuse("it would change the meaning of the references inside it");
    }
    const auto known = EnforcedKeywords().find(keyword);
    if (known == EnforcedKeywords().end()) continue;  // An annotation, or not JSON Schema's.
    KVRELAY_RETURN_IF_ERROR(CheckKeyword(keyword, value, known->second.takes));
    if (keyword == "$ref") {
      KVRELAY_ASSIGN_OR_RETURN(const SchemaTerm target, FollowReference(value, root));
      KVRELAY_RETURN_IF_ERROR(AddTerm(target, root, depth + 1, all));
    } else if (keyword == "allOf") {
      for (size_t i = 0; i < value.json->size(); ++i) {
        KVRELAY_RETURN_IF_ERROR(AddTerm(value.At(i), root, depth + 1, all));
      }
    } else if (keyword == "anyOf" || keyword == "oneOf") {
      add_once(all.unions, value);
    } else {
      add_once(all.schemas, term);
    }
  }
  return absl::OkStatus();
}

int64_t CountIn(const SchemaTerm& term) {
  return static_cast<int64_t>(std::min(term.json->get<double>(), 1e9));
}

}  // namespace

std::optional<SchemaTerm> SchemaTerm::Find(const std::string& key) const {
  const auto member = json->find(key);
  if (member == json->end()) return std::nullopt;
  return SchemaTerm{&*member, Cat(path, "/", absl::StrReplaceAll(key, {{"~", "~0"}, {"/", "~1"}}))};
}

SchemaTerm SchemaTerm::At(size_t index) const { return {&json->at(index), Cat(path, "/", index)}; }

absl::Status SchemaTerm::Refuse(std::string_view why) const {
  return InvalidArgument("cannot enforce \"", path.substr(path.rfind('/') + 1), "\" at ", path,
                         ": ", why);
}

int JsonTypeOf(const OrderedJson& value) {
  if (value.is_number()) {
    return std::floor(value.get<double>()) == value.get<double>() ? kJsonInteger : kJsonFraction;
  }
  if (value.is_structured()) return value.is_array() ? kJsonArray : kJsonObject;
  if (value.is_string()) return kJsonString;
  return value.is_null() ? kJsonNull : kJsonBoolean;
}

absl::Status Conjunction::Add(const SchemaTerm& term, const SchemaTerm& root) {
  return AddTerm(term, root, 0, *this);
}

SchemaTerms Conjunction::All(const std::string& keyword) const {
  SchemaTerms result;
  for (const SchemaTerm& schema : schemas) {
    if (const auto value = schema.Find(keyword)) result.push_back(*value);
  }
  return result;
}

int64_t Conjunction::AtLeast(const std::string& keyword) const {
  int64_t bound = 0;
  for (const SchemaTerm& term : All(keyword)) bound = std::max(bound, CountIn(term));
  return bound;
}

int64_t Conjunction::AtMost(const std::string& keyword) const {
  int64_t bound = -1;
  for (const SchemaTerm& term : All(keyword)) {
    if (bound < 0 || CountIn(term) < bound) bound = CountIn(term);
  }
  return bound;
}

int Conjunction::Types() const {
  int types = kEveryJsonType;
  for (const SchemaTerm& schema : schemas) {
    if (schema.json->is_boolean()) return 0;
    const auto type = schema.Find("type");
    const auto nullable = schema.Find("nullable");  // OpenAPI 3.0's.
    if (type)
      types &= TypesNamed(*type->json) | (nullable && *nullable->json == true ? kJsonNull : 0);
  }
  return types;
}

std::optional<std::vector<OrderedJson>> Conjunction::Values() const {
  std::vector<OrderedJson> lists;
  for (const SchemaTerm& term : All("const")) lists.push_back(OrderedJson::array({*term.json}));
  for (const SchemaTerm& term : All("enum")) lists.push_back(*term.json);
  if (lists.empty()) return std::nullopt;
  const int types = Types();
  std::vector<OrderedJson> values;
  for (const OrderedJson& value : lists[0]) {
    const auto has = [&](const OrderedJson& list) { return ListsValue(list, value); };
    if ((JsonTypeOf(value) & types) != 0 && std::all_of(lists.begin() + 1, lists.end(), has)) {
      values.push_back(value);
    }
  }
  return values;
}

std::set<std::string> Conjunction::Required() const {
  std::set<std::string> names;
  for (const SchemaTerm& term : All("required")) {
    for (const OrderedJson& name : *term.json) names.insert(name.get<std::string>());
  }
  return names;
}

SchemaTerms Conjunction::OfProperty(const std::string& name) const {
  SchemaTerms result;
  for (const SchemaTerm& schema : schemas) {
    std::optional<SchemaTerm> term = schema.Find("properties");
    if (term) term = term->Find(name);
    if (!term) term = schema.Find("additionalProperties");
    if (term) result.push_back(*term);
  }
  return result;
}

SchemaTerms Conjunction::OfItem(size_t index) const {
  SchemaTerms result;
  for (const SchemaTerm& schema : schemas) {
    std::optional<SchemaTerm> prefix = schema.Find("prefixItems");
    std::optional<SchemaTerm> rest = schema.Find("items");
    if (rest && rest->json->is_array()) {  // A tuple as draft 7 spells it.
      prefix = rest;
      rest = schema.Find("additionalItems");
    }
    if (prefix && index < prefix->json->size()) rest = prefix->At(index);
    if (rest) result.push_back(*rest);
  }
  return result;
}

std::vector<std::string> KeywordsFor(int types) {
  std::vector<std::string> result;
  for (const auto& [keyword, its] : EnforcedKeywords()) {
    if ((its.constrains & types) != 0) result.push_back(keyword);
  }
  return result;
}

bool AreDisjoint(const Conjunction& a, const Conjunction& b, const SchemaTerm& root, int depth) {
  const auto a_values = a.Values();
  const auto b_values = b.Values();
  if (a_values || b_values) {
    const std::vector<OrderedJson>& values = a_values ? *a_values : *b_values;
    const int other_types = (a_values ? b : a).Types();
    const bool both = a_values && b_values;
    const OrderedJson others = both ? OrderedJson(*b_values) : OrderedJson();
    return std::none_of(values.begin(), values.end(), [&](const OrderedJson& value) {
      return both ? ListsValue(others, value) : (JsonTypeOf(value) & other_types) != 0;
    });
  }
  const int common_types = a.Types() & b.Types();
  if (common_types != kJsonObject || depth == 2) return common_types == 0;
  std::set<std::string> names = a.Required();
  names.merge(b.Required());
  return std::any_of(names.begin(), names.end(), [&](const std::string& name) {
    // A schema that is refused here is refused again, with its message, when it is written.
    Conjunction in_a;
    Conjunction in_b;
    for (const SchemaTerm& term : a.OfProperty(name)) in_a.Add(term, root).IgnoreError();
    for (const SchemaTerm& term : b.OfProperty(name)) in_b.Add(term, root).IgnoreError();
    return AreDisjoint(in_a, in_b, root, depth + 1);
  });
}

}  // namespace kvrelay
