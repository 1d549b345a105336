#include "common/text/template/conversation.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <utility>

#include "common/text/template/error.h"
#include "common/text/template/format.h"
#include "common/text/template/json_reader.h"
#include "common/text/template/tool_json.h"
#include "common/text/template/unicode.h"

namespace kvrelay::jinja {
namespace {

using Content = MessageForm::Content;
using ArgumentsForm = MessageForm::Arguments;

// A template may build a control token from one of these, as in '<|' + role + '|>'. Any other role
// is the client's text.
constexpr std::string_view kKnownRoles[] = {"system", "developer", "user",    "assistant",
                                            "tool",   "function",  "ipython", "observation"};

// The members of a JSON object. An empty text has none.
absl::StatusOr<std::span<const Dict::Entry>> ReadMembers(Runtime& runtime, std::string_view json) {
  if (json.empty()) return std::span<const Dict::Entry>();
  KVRELAY_ASSIGN_OR_RETURN(const Value parsed, ReadJson(runtime, json));
  const Dict* object = parsed.Object<const Dict>();
  if (!object) return InvalidArgument("expected a JSON object, found ", TypeName(parsed));
  return std::span(object->entries());
}

Value With(Runtime& runtime, Dict dict, std::string_view key, const Value& value) {
  dict.Set(key, value);
  return runtime.NewDict(std::move(dict));
}

// Makes the dict of one message. Throws TemplateError.
class MessageBuilder {
 public:
  MessageBuilder(Runtime& runtime, const ChatMessage& message, const MessageForm& form)
      : runtime_(runtime),
        message_(message),
        form_(form),
        source_(message.role == "assistant" ? Source::kAnswer : Source::kClient) {}

  Value Build(ContentSupport support, const SourcedText* content) {
    const bool is_known = std::ranges::count(kKnownRoles, message_.role) > 0;
    Dict fields;
    fields.Set("role", NewText(message_.role, is_known ? Source::kTemplate : Source::kClient));
    if (form_.content == Content::kText) support = ContentSupport::kText;
    fields.Set("content", content ? BuildSourced(support, *content) : BuildContent(support));
    if (message_.name) fields.Set("name", NewText(*message_.name, Source::kClient));
    if (message_.tool_call_id) {
      fields.Set("tool_call_id", NewText(*message_.tool_call_id, Source::kClient));
    }
    if (message_.reasoning) {
      const String reasoning = NewText(*message_.reasoning, source_);
      fields.Set("reasoning_content", reasoning);
      fields.Set("thinking", reasoning);
    }
    if (!message_.tool_calls.empty()) {
      std::vector<Value> calls;
      for (const ToolCall& call : message_.tool_calls) runtime_.Append(calls, BuildCall(call));
      fields.Set("tool_calls", runtime_.NewSequence(calls));
    }
    return runtime_.NewDict(std::move(fields));
  }

 private:
  String NewText(std::string_view text, Source source) {
    if (FindInvalidUtf8(text)) Fail("its text is not valid UTF-8");
    return runtime_.NewString(text, source);
  }

  Value BuildContent(ContentSupport support) {
    if (message_.content_is_null) {
      return form_.content == Content::kAsSent ? Value(None{.prints_as_nothing = true}) : String{};
    }
    if (!message_.parts.empty()) {
      if (support != ContentSupport::kText) return BuildParts(message_.parts);
      return NewText(absl::StrJoin(message_.parts, "\n"), source_);  // as vLLM joins them
    }
    if (support == ContentSupport::kParts) return BuildParts({&message_.content, 1});
    return NewText(message_.content, source_);
  }

  Value BuildParts(std::span<const std::string> texts) {
    Dict typed;
    typed.Set("type", String{"text"});
    std::vector<Value> parts;
    for (const std::string& text : texts) {
      runtime_.Append(parts, With(runtime_, typed, "text", NewText(text, source_)));
    }
    return runtime_.NewSequence(parts);
  }

  Value BuildSourced(ContentSupport support, const SourcedText& content) {
    if (FindInvalidUtf8(content.text())) Fail("its text is not valid UTF-8");
    const String text = runtime_.NewString(content);
    if (support != ContentSupport::kParts) return text;
    Dict typed;
    typed.Set("type", String{"text"});
    const std::vector<Value> parts = {With(runtime_, typed, "text", text)};
    return runtime_.NewSequence(parts);
  }

  Value BuildCall(const ToolCall& call) {
    Dict function;
    function.Set("name", NewText(call.name, Source::kClient));
    function.Set("arguments", BuildArguments(call.arguments));
    Dict fields;
    if (!call.id.empty()) fields.Set("id", NewText(call.id, Source::kClient));
    fields.Set("type", String{"function"});
    return With(runtime_, std::move(fields), "function", runtime_.NewDict(std::move(function)));
  }

  // A model may have been cut off in the middle of a call, or have given no arguments at all.
  Value BuildArguments(std::string_view text) {
    Value given = NewText(text, Source::kClient);
    if (StripLeft(text).empty()) given = String{"{}"};
    if (form_.arguments == ArgumentsForm::kText) return given;
    const Value parsed = ReadJson(runtime_, ExpectString(given)).value_or(given);
    if (form_.arguments == ArgumentsForm::kParsed || parsed.Is<const Dict*>()) return parsed;
    return With(runtime_, {}, "arguments", parsed);
  }

  Runtime& runtime_;
  const ChatMessage& message_;
  const MessageForm form_;
  const Source source_;  // The source of the content and the reasoning.
};

bool IsListOfObjects(const Value& value) {
  const Sequence* list = value.If<Sequence>();
  return list && std::all_of(list->data, list->data + list->size,
                             [](const Value& item) { return item.Is<const Dict*>(); });
}

absl::Status CheckVariable(std::string_view name, const Value& value) {
  if (name == "messages" || name == "add_generation_prompt" ||
      (name == "continue_final_message" && IsTrue(value))) {
    return InvalidArgument("'", name, "' is a field of the request; set it there");
  }
  // transformers acts on this itself, so passing it on would ignore it.
  if (name == "chat_template" && IsTrue(value)) {
    return InvalidArgument("'", name, "' is not supported; send the prompt as text instead");
  }
  if ((name == "tools" || name == "documents") && !value.Is<None>() && !IsListOfObjects(value)) {
    return InvalidArgument("'", name, "' must be a list of objects");
  }
  return absl::OkStatus();
}

}  // namespace

std::vector<MessageForm> FormsFor(std::span<const ChatMessage> messages) {
  bool has_none = false;
  bool has_parts = false;
  bool has_calls = false;
  for (const ChatMessage& message : messages) {
    has_none |= message.content_is_null;
    has_parts |= !message.parts.empty();
    has_calls |= !message.tool_calls.empty();
  }
  std::vector<MessageForm> forms;
  const auto add = [&](Content content) {
    forms.push_back({content, ArgumentsForm::kParsed});
    if (!has_calls) return;
    forms.push_back({content, ArgumentsForm::kText});
    forms.push_back({content, ArgumentsForm::kObject});
  };
  add(Content::kAsSent);
  if (has_none) add(Content::kWithoutNone);
  if (has_parts) add(Content::kText);
  return forms;
}

absl::StatusOr<Sequence> ToValue(Runtime& runtime, std::span<const ChatMessage> messages,
                                 const ContentSupportByRole& support, const MessageForm& form,
                                 std::span<const SourcedText> contents) {
  if (messages.empty()) return InvalidArgument("a conversation needs at least one message");
  std::vector<Value> items;
  for (const ChatMessage& message : messages) {
    const auto known = support.find(message.role);
    const size_t index = items.size();
    const bool is_replaced = index < contents.size() && !contents[index].text().empty();
    const absl::StatusOr<Value> item = Catching([&] {
      return MessageBuilder(runtime, message, form)
          .Build(known == support.end() ? ContentSupport::kText : known->second,
                 is_replaced ? &contents[index] : nullptr);
    });
    if (!item.ok()) return Annotate(item.status(), Cat("message ", items.size()));
    items.push_back(*item);
  }
  return Catching([&] { return runtime.NewSequence(items); });
}

absl::Status AddTools(Runtime& runtime, std::span<const Tool> tools, Dict& variables) {
  if (tools.empty()) return absl::OkStatus();
  std::string list;
  for (const Tool& tool : tools) list += Cat(list.empty() ? "" : ", ", ToolAsJson(tool));
  return Annotate(AddVariables(runtime, Cat(R"({"tools": [)", list, "]}"), variables), "tools");
}

absl::Status AddVariables(Runtime& runtime, std::string_view json, Dict& variables) {
  KVRELAY_ASSIGN_OR_RETURN(const auto members, ReadMembers(runtime, json));
  for (const auto& [name, value] : members) {
    KVRELAY_RETURN_IF_ERROR(CheckVariable(ExpectString(name), value));
    variables.Set(name, value);
  }
  return absl::OkStatus();
}

}  // namespace kvrelay::jinja
