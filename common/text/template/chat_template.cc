#include "common/text/template/chat_template.h"

#include <algorithm>
#include <optional>

#include "common/text/template/error.h"
#include "common/text/template/json_reader.h"
#include "common/text/template/template.h"
#include "common/text/template/template_files.h"
#include "common/text/template/unicode.h"

namespace kvrelay {
namespace {

using jinja::Dict;
using jinja::Runtime;
using jinja::Value;

absl::StatusOr<jinja::Template> Parse(const TemplateFiles::Source& source) {
  absl::StatusOr<jinja::Template> parsed = jinja::Template::Parse(source.text);
  if (!parsed.ok()) return Annotate(parsed.status(), source.origin);
  return parsed;
}

// The members of a JSON object. An empty text has none.
absl::StatusOr<std::span<const Dict::Entry>> ReadMembers(Runtime& runtime, std::string_view json) {
  if (json.empty()) return std::span<const Dict::Entry>();
  KVRELAY_ASSIGN_OR_RETURN(const Value parsed, jinja::ReadJson(runtime, json));
  const Dict* object = parsed.Object<const Dict>();
  if (!object) return InvalidArgument("expected a JSON object, found ", jinja::TypeName(parsed));
  return std::span(object->entries());
}

// The result points into `messages`.
absl::StatusOr<jinja::Sequence> ToValue(Runtime& runtime, std::span<const ChatMessage> messages) {
  return jinja::Catching([&] {
    if (messages.empty()) jinja::Fail("a conversation needs at least one message");
    std::vector<Value> items;
    for (const ChatMessage& message : messages) {
      if (FindInvalidUtf8(message.role) || FindInvalidUtf8(message.content)) {
        jinja::Fail("message ", items.size(), " is not valid UTF-8");
      }
      Dict fields;
      fields.Set("role", jinja::String{message.role});
      fields.Set("content", jinja::String{message.content});
      const auto more = ReadMembers(runtime, message.fields_json);
      if (!more.ok()) jinja::Fail("message ", items.size(), ": ", more.status().message());
      for (const auto& [name, value] : *more) fields.Set(name, value);
      runtime.Append(items, runtime.NewDict(std::move(fields)));
    }
    return runtime.NewSequence(items);
  });
}

bool IsListOfObjects(const Value& value) {
  const jinja::Sequence* list = value.If<jinja::Sequence>();
  return list && std::all_of(list->data, list->data + list->size,
                             [](const Value& item) { return item.Is<const Dict*>(); });
}

absl::Status CheckVariable(std::string_view name, const Value& value) {
  if (name == "messages" || name == "add_generation_prompt") {
    return InvalidArgument("'", name, "' is a field of the request; set it there");
  }
  // transformers acts on these itself, so passing them on would ignore them.
  if ((name == "continue_final_message" || name == "chat_template") && jinja::IsTrue(value)) {
    return InvalidArgument("'", name, "' is not supported; send the prompt as text instead");
  }
  if ((name == "tools" || name == "documents") && !value.Is<jinja::None>() &&
      !IsListOfObjects(value)) {
    return InvalidArgument("'", name, "' must be a list of objects");
  }
  return absl::OkStatus();
}

absl::Status AddVariables(Runtime& runtime, std::string_view json, Dict& variables) {
  KVRELAY_ASSIGN_OR_RETURN(const auto members, ReadMembers(runtime, json));
  for (const auto& [name, value] : members) {
    KVRELAY_RETURN_IF_ERROR(CheckVariable(jinja::ExpectString(name), value));
    variables.Set(name, value);
  }
  return absl::OkStatus();
}

}  // namespace

struct ChatTemplate::Parts {
  jinja::Template standard;
  std::optional<jinja::Template> tool_use;  // takes over when tools are given
  std::map<std::string, std::string> special_tokens;
};

ChatTemplate::ChatTemplate(std::unique_ptr<const Parts> parts) : parts_(std::move(parts)) {}
ChatTemplate::~ChatTemplate() = default;

absl::StatusOr<std::unique_ptr<ChatTemplate>> ChatTemplate::Load(
    const std::filesystem::path& folder) {
  KVRELAY_ASSIGN_OR_RETURN(TemplateFiles files, ReadTemplateFiles(folder));
  if (files.templates.empty()) return std::unique_ptr<ChatTemplate>();
  if (!files.templates.contains("default")) {
    return InvalidArgument(folder.string(), " has a chat template named '",
                           files.templates.begin()->first,
                           "' but none named 'default'; put one in chat_template.jinja");
  }
  KVRELAY_ASSIGN_OR_RETURN(jinja::Template standard, Parse(files.templates["default"]));
  Parts parts{std::move(standard), std::nullopt, std::move(files.special_tokens)};
  if (files.templates.contains("tool_use")) {
    KVRELAY_ASSIGN_OR_RETURN(parts.tool_use, Parse(files.templates["tool_use"]));
  }
  return std::unique_ptr<ChatTemplate>(new ChatTemplate(std::make_unique<Parts>(std::move(parts))));
}

absl::StatusOr<std::string> ChatTemplate::Render(std::span<const ChatMessage> messages,
                                                 const ChatOptions& options) const {
  Runtime runtime;
  KVRELAY_ASSIGN_OR_RETURN(const jinja::Sequence conversation, ToValue(runtime, messages));
  Dict variables;
  for (const auto& [name, text] : parts_->special_tokens) variables.Set(name, jinja::String{text});
  variables.Set("messages", conversation);
  variables.Set("add_generation_prompt", options.add_generation_prompt);
  variables.Set("tools", jinja::None{});
  variables.Set("documents", jinja::None{});
  KVRELAY_RETURN_IF_ERROR(Annotate(AddVariables(runtime, options.variables_json, variables),
                                   "chat template variables"));

  const bool use_tools = parts_->tool_use && !variables.Find("tools")->Is<jinja::None>();
  absl::StatusOr<std::string> prompt =
      (use_tools ? *parts_->tool_use : parts_->standard).Render(runtime, variables);
  if (!prompt.ok()) return Annotate(prompt.status(), "chat template");
  return prompt;
}

}  // namespace kvrelay
