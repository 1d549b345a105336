#include "decode_service/http/openai/constraints.h"

#include <algorithm>
#include <string_view>
#include <utility>
#include <vector>

#include "common/base/status.h"

namespace kvrelay::http::openai {
namespace {

using ConstraintKind = Constraint::Kind;

struct ConstraintField {
  const char* name;
  ConstraintKind kind;
};

constexpr ConstraintField kConstraintsInBody[] = {
    // vLLM's older names.
    {"guided_json", ConstraintKind::kJsonSchema},
    {"guided_regex", ConstraintKind::kRegex},
    {"guided_choice", ConstraintKind::kChoice},
    {"guided_grammar", ConstraintKind::kGrammar},
    {"structural_tag", ConstraintKind::kStructuralTag},
    // llama.cpp's and SGLang's.
    {"json_schema", ConstraintKind::kJsonSchema},
    {"grammar", ConstraintKind::kGrammar},
    {"regex", ConstraintKind::kRegex},
    {"ebnf", ConstraintKind::kGrammar}};

constexpr ConstraintField kStructuredOutputs[] = {
    {"json", ConstraintKind::kJsonSchema},
    {"regex", ConstraintKind::kRegex},
    {"choice", ConstraintKind::kChoice},
    {"grammar", ConstraintKind::kGrammar},
    {"structural_tag", ConstraintKind::kStructuralTag}};

constexpr char kFixedWhiteSpace[] =
    "is not supported: JSON may have one space or one indented line break between its parts; for "
    "another layout, use a grammar";

// A schema or a structural tag may come as an object, or as the text of one.
std::string ReadJsonText(Fields& fields, const char* name, const OrderedJson& value) {
  if (value.is_object()) return value.dump();
  if (!value.is_string()) {
    fields.Fail(name, "must be a JSON object, or the text of one");
    return "";
  }
  std::string text = value.get<std::string>();
  const absl::Status status = ParseOrderedJson(text).status();
  if (!status.ok()) fields.Fail(name, Cat("cannot be read: ", status.message()));
  return text;
}

// An empty object is not off: as a schema, it asks for any JSON.
std::optional<Constraint> ReadField(Fields& fields, const ConstraintField& field) {
  const OrderedJson* value = fields.TakeUnlessOff(field.name);
  if (!value) return std::nullopt;
  Constraint constraint{field.kind};
  const auto is_text = [](const OrderedJson& choice) { return choice.is_string(); };
  if (field.kind == ConstraintKind::kJsonSchema || field.kind == ConstraintKind::kStructuralTag) {
    constraint.text = ReadJsonText(fields, field.name, *value);
  } else if (field.kind != ConstraintKind::kChoice) {
    constraint.text = fields.Text(field.name).value_or("");
  } else if (value->is_array() && std::all_of(value->begin(), value->end(), is_text)) {
    constraint.choices = value->get<std::vector<std::string>>();
  } else {
    fields.Fail(field.name, "must be a list of strings");
  }
  return constraint;
}

std::optional<Constraint> ReadSchema(Fields& fields) {
  return ReadField(fields, {"schema", ConstraintKind::kJsonSchema});
}

std::optional<Constraint> ReadNamedSchema(Fields& format) {
  const OrderedJson* object = format.Take("json_schema");
  if (!object) {
    // llama.cpp also takes the schema beside the type.
    std::optional<Constraint> schema = ReadSchema(format);
    if (!schema) format.Fail("json_schema", "is missing");
    return schema;
  }
  Fields members(*object, "response_format.json_schema.", &format);
  std::optional<Constraint> schema = ReadSchema(members);
  if (!schema) members.Fail("schema", R"(is missing; for any object, use the type "json_object")");
  // A schema is always enforced, and the model does not see it.
  members.Ignore({"name", "description", "strict"});
  format.Update(members.Finish());
  return schema;
}

std::optional<Constraint> ReadResponseFormat(Fields& body) {
  const OrderedJson* object = body.TakeUnlessOff("response_format");
  if (!object) return std::nullopt;
  // Some clients send every member, unset.
  if (object->is_object() && std::all_of(object->begin(), object->end(), IsOff)) {
    return std::nullopt;
  }
  Fields format(*object, "response_format.", &body);
  const std::optional<std::string> type = format.Text("type");
  std::optional<Constraint> constraint;
  if (type == "json_schema") {
    constraint = ReadNamedSchema(format);
  } else if (type == "json_object") {
    constraint = ReadSchema(format);  // As in llama.cpp.
    if (!constraint) constraint = Constraint{ConstraintKind::kJsonSchema, kAnyJsonObject};
  } else if (type == "structural_tag") {
    format.Ignore({"format", "structures", "triggers"});
    constraint = Constraint{ConstraintKind::kStructuralTag, object->dump()};
  } else if (type != "text") {
    format.Fail("type", R"(must be "text", "json_object", "json_schema" or "structural_tag")");
  }
  body.Update(format.Finish());
  return constraint;
}

// Keeps the one constraint that a request may have.
class OnlyConstraint {
 public:
  explicit OnlyConstraint(Fields& body) : body_(body) {}

  // `path` is a member of the body, or one inside it, such as "structured_outputs.json".
  void Offer(std::string path, std::optional<Constraint> constraint) {
    if (!constraint) return;
    if (constraint_) {
      return body_.Fail(path, Cat("cannot be combined with ", path_, "; send only one of them"));
    }
    path_ = std::move(path);
    constraint_ = std::move(constraint);
  }

  AskedConstraint Take() { return {path_.substr(0, path_.find('.')), std::move(constraint_)}; }

 private:
  Fields& body_;
  std::string path_;
  std::optional<Constraint> constraint_;
};

void ReadStructuredOutputs(Fields& body, OnlyConstraint& only) {
  const OrderedJson* object = body.TakeUnlessOff("structured_outputs");
  if (!object) return;
  constexpr char kPrefix[] = "structured_outputs.";
  Fields options(*object, kPrefix, &body);
  for (const ConstraintField& field : kStructuredOutputs) {
    only.Offer(Cat(kPrefix, field.name), ReadField(options, field));
  }
  if (options.Bool("json_object").value_or(false)) {
    only.Offer(Cat(kPrefix, "json_object"),
               Constraint{ConstraintKind::kJsonSchema, kAnyJsonObject});
  }
  for (const char* name : {"disable_any_whitespace", "whitespace_pattern"}) {
    if (options.TakeUnlessOff(name)) options.Fail(name, kFixedWhiteSpace);
  }
  // Both always hold: there is one compiler, and only additionalProperties allows unlisted keys.
  options.Ignore({"disable_fallback", "disable_additional_properties"});
  // To ignore a misspelt member would leave the answer unconstrained.
  const OrderedJson rest = options.TakeRest();
  for (const auto& [name, value] : rest.items()) {
    if (IsOff(value)) continue;
    options.Fail(name,
                 "is not known; use json, json_object, regex, choice, grammar or structural_tag");
  }
  body.Update(options.Finish());
}

}  // namespace

AskedConstraint ReadConstraint(Fields& body) {
  OnlyConstraint only(body);
  only.Offer("response_format", ReadResponseFormat(body));
  ReadStructuredOutputs(body, only);
  for (const ConstraintField& field : kConstraintsInBody) {
    only.Offer(field.name, ReadField(body, field));
  }
  if (body.TakeUnlessOff("guided_whitespace_pattern")) {
    body.Fail("guided_whitespace_pattern", kFixedWhiteSpace);
  }
  for (const char* name : {"grammar_lazy", "grammar_triggers"}) {
    if (body.TakeUnlessOff(name)) body.Fail(name, "is not supported: use a structural_tag");
  }
  body.Ignore({"guided_decoding_backend"});
  return only.Take();
}

}  // namespace kvrelay::http::openai
