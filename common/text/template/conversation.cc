#include "common/text/template/conversation.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <utility>

#include "common/text/template/error.h"
#include "common/text/template/format.h"
#include "common/text/template/json_reader.h"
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

  Value Build(ContentSupport support) {
    const bool is_known = std::ranges::count(kKnownRoles, message_.role) > 0;
    Dict fields;
    fields.Set("role", NewText(message_.role, is_known ? Source::kTemplate : Source::kClient));
    fields.Set("content",
               BuildContent(form_.content == Content::kText ? ContentSupport::kText : support));
    const auto more = ReadMembers(runtime_, message_.fields_json);
    if (!more.ok()) Fail(more.status().message());
    for (const auto& [name, value] : *more) fields.Set(name, BuildField(ExpectString(name), value));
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

  Value BuildField(std::string_view name, const Value& value) {
    if ((name == "reasoning_content" || name == "thinking") && value.Is<String>()) {
      return NewText(ExpectString(value), source_);
    }
    if (name != "tool_calls" || !value.Is<Sequence>()) return value;
    std::vector<Value> calls;
    for (const Value& call : ItemsOf(*value.If<Sequence>()))
      runtime_.Append(calls, BuildCall(call));
    return runtime_.NewSequence(calls);
  }

  Value BuildCall(const Value& call) {
    const Value* member = call.Is<const Dict*>() ? ExpectDict(call).Find("function") : nullptr;
    const Dict* function = member ? member->Object<const Dict>() : nullptr;
    if (!function) return call;
    const Value* given = function->Find("arguments");
    const Value arguments = BuildArguments(given ? *given : None{});
    return With(runtime_, ExpectDict(call), "function",
                With(runtime_, *function, "arguments", arguments));
  }

  // A model may have been cut off in the middle of a call, or have given no arguments at all.
  Value BuildArguments(Value given) {
    if (given.Is<None>() || (given.Is<String>() && StripLeft(ExpectString(given)).empty())) {
      given = String{"{}"};
    }
    if (form_.arguments == ArgumentsForm::kText) {
      return given.Is<String>() ? given : ToJson(runtime_, given, {});
    }
    const Value parsed =
        given.Is<String>() ? ReadJson(runtime_, ExpectString(given)).value_or(given) : given;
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
  if (name == "messages" || name == "add_generation_prompt") {
    return InvalidArgument("'", name, "' is a field of the request; set it there");
  }
  // transformers acts on these itself, so passing them on would ignore them.
  if ((name == "continue_final_message" || name == "chat_template") && IsTrue(value)) {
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
    has_calls |= message.fields_json.find("\"tool_calls\"") != std::string::npos;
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
                                 const ContentSupportByRole& support, const MessageForm& form) {
  if (messages.empty()) return InvalidArgument("a conversation needs at least one message");
  std::vector<Value> items;
  for (const ChatMessage& message : messages) {
    const auto known = support.find(message.role);
    const absl::StatusOr<Value> item = Catching([&] {
      return MessageBuilder(runtime, message, form)
          .Build(known == support.end() ? ContentSupport::kText : known->second);
    });
    if (!item.ok()) return Annotate(item.status(), Cat("message ", items.size()));
    items.push_back(*item);
  }
  return Catching([&] { return runtime.NewSequence(items); });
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
