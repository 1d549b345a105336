#include "common/chat/chat_format.h"

#include <algorithm>
#include <set>
#include <utility>

#include "common/base/json.h"
#include "common/base/json_string.h"
#include "common/base/status.h"
#include "common/chat/detection.h"
#include "common/chat/reply_grammar.h"
#include "common/chat/syntax.h"

namespace kvrelay {
namespace {

constexpr size_t kMaxTools = 512;

absl::Status ValidateTool(const Tool& tool) {
  if (tool.name.empty() || tool.name.size() > chat::kMaxToolNameBytes ||
      !std::ranges::all_of(tool.name, chat::IsToolNameByte)) {
    return InvalidArgument("a name must be 1 to ", chat::kMaxToolNameBytes,
                           " letters, digits or any of _-.:/");
  }
  if (tool.parameters_json.empty()) return absl::OkStatus();
  KVRELAY_RETURN_IF_ERROR(Annotate(ParseJson(tool.parameters_json).status(), "parameters"));
  if (chat::IsJsonObject(tool.parameters_json)) return absl::OkStatus();
  return InvalidArgument("parameters must be a JSON schema, which is an object");
}

// Reads the end of the prompt, back to the special token that has opened the answer's turn.
chat::AnswerStart FindAnswerStart(const Tokenizer& tokenizer, const chat::AnswerSyntax& syntax,
                                  std::span<const Token> prompt) {
  using enum chat::AnswerStart;
  const chat::ReasoningFormat& reasoning = syntax.reasoning;
  if (reasoning.open.empty()) return syntax.is_continued ? kInContent : kBeginning;
  // Unless a message is continued, only the last marker counts.
  constexpr size_t kMaxMarkerTokens = 64;
  if (!syntax.is_continued) prompt = prompt.last(std::min(prompt.size(), kMaxMarkerTokens));
  size_t first = prompt.size();
  while (first > 0 &&
         (!tokenizer.IsSpecial(prompt[first - 1]) || syntax.markers.Contains(prompt[first - 1]))) {
    --first;
  }
  std::string tail;
  for (const Token token : prompt.subspan(first))
    syntax.markers.Append(token, tokenizer.BytesOf(token), tail);
  if (syntax.is_continued) {
    const size_t open = tail.rfind(reasoning.open);
    return open != tail.npos && tail.find(reasoning.close, open) == tail.npos ? kInReasoning
                                                                              : kInContent;
  }
  if (chat::Trimmed(tail).ends_with(reasoning.open)) return kInReasoning;
  return chat::Trimmed(tail).ends_with(reasoning.close) ? kAfterReasoning : kBeginning;
}

}  // namespace

absl::Status ValidateTools(const ChatOptions& options) {
  if (options.tools.size() > kMaxTools) {
    return InvalidArgument("tools has ", options.tools.size(), " entries; send at most ",
                           kMaxTools);
  }
  std::set<std::string_view> names;
  for (const Tool& tool : options.tools) {
    KVRELAY_RETURN_IF_ERROR(Annotate(ValidateTool(tool), Cat("tools[", names.size(), "]")));
    if (!names.insert(tool.name).second) {
      return InvalidArgument("tools has two named '", tool.name, "'; rename one");
    }
  }
  const ToolChoice& choice = options.tool_choice;
  if (choice.mode == ToolChoice::Mode::kNamed && !names.contains(choice.name)) {
    return InvalidArgument("tool_choice names ",
                           JsonString(choice.name.substr(0, chat::kMaxToolNameBytes)),
                           ", which is not among the tools");
  }
  if (choice.mode == ToolChoice::Mode::kRequired && names.empty()) {
    return InvalidArgument("tool_choice requires a call, but there are no tools");
  }
  return absl::OkStatus();
}

struct ChatFormat::Parts {
  const Tokenizer& tokenizer;
  const ChatTemplate& chat_template;
  chat::Detected detected;
};

ChatFormat::ChatFormat(std::unique_ptr<const Parts> parts) : parts_(std::move(parts)) {}
ChatFormat::~ChatFormat() = default;

absl::StatusOr<std::unique_ptr<ChatFormat>> ChatFormat::Detect(const ModelFiles& files,
                                                               const Tokenizer& tokenizer,
                                                               const ChatTemplate& chat_template) {
  Parts parts{tokenizer, chat_template, chat::DetectFormats(files, tokenizer, chat_template)};
  return std::unique_ptr<ChatFormat>(new ChatFormat(std::make_unique<Parts>(std::move(parts))));
}

absl::StatusOr<SourcedText> ChatFormat::Render(std::span<const ChatMessage> messages,
                                               const ChatOptions& options) const {
  KVRELAY_RETURN_IF_ERROR(ValidateTools(options));
  const bool has_history = std::ranges::any_of(messages, [](const ChatMessage& message) {
    return !message.tool_calls.empty() || message.role == "tool";
  });
  if (options.continue_final_message && !messages.empty() && !messages.back().tool_calls.empty()) {
    return InvalidArgument("continue_final_message cannot continue a message that has tool calls");
  }
  if (options.tools.empty() && !has_history) return parts_->chat_template.Render(messages, options);

  const chat::Detected& detected = parts_->detected;
  const bool has_variable = ParseJson(options.variables_json).value_or(Json()).contains("tools");
  if (has_variable && !options.tools.empty()) {
    return InvalidArgument(
        "tools are given both in the request and as a template variable; leave the variable out");
  }
  const bool has_tools = has_variable || !options.tools.empty();
  chat::TemplateAbilities abilities = has_tools ? detected.with_tools : detected.without_tools;
  // The template's own way of writing calls would contradict the generic one.
  if (name() == chat::GenericCallFormat().name && options.may_call()) {
    abilities = {.has_system_role = detected.without_tools.has_system_role};
  }
  const auto render = [&](const ChatOptions& given) {
    return chat::RenderWithHelp(parts_->chat_template, abilities, detected.calls, messages, given);
  };
  absl::StatusOr<SourcedText> prompt = render(options);
  if (prompt.ok()) return prompt;
  // Clients may leave a tool's description out, but some templates insist on one.
  ChatOptions described = options;
  for (Tool& tool : described.tools) tool.description = tool.description.value_or("");
  return described.tools == options.tools ? std::move(prompt) : render(described);
}

absl::StatusOr<ReplyPlan> ChatFormat::PlanReply(const ChatOptions& options,
                                                std::span<const Token> prompt,
                                                const std::optional<Constraint>& content) const {
  KVRELAY_RETURN_IF_ERROR(ValidateTools(options));
  const chat::Detected& detected = parts_->detected;
  const bool may_call = options.may_call();
  if (!may_call && detected.reasoning.open.empty()) return ReplyPlan{.constraint = content};

  const bool has_grammar = content || chat::NeedsCallGrammar(options);
  const auto syntax = std::make_shared<chat::AnswerSyntax>();
  // A grammar lets the model spell out an added token that is not special, so the parser must too.
  syntax->markers = chat::Markers(/*only_special=*/has_grammar);
  syntax->reasoning = syntax->markers.Add(parts_->tokenizer, detected.reasoning);
  if (may_call) {
    syntax->calls = syntax->markers.Add(parts_->tokenizer, detected.calls);
    const chat::CallStep::Kind body = chat::BodyOf(detected.calls).kind;
    const bool needs_types =
        body == chat::CallStep::Kind::kXmlArguments || body == chat::CallStep::Kind::kBareArguments;
    for (const Tool& tool : options.tools) {
      syntax->tools[tool.name] =
          needs_types ? chat::ParameterTypesOf(tool) : chat::ParameterTypes();
    }
  }
  syntax->is_continued = options.continue_final_message;
  syntax->start = FindAnswerStart(parts_->tokenizer, *syntax, prompt);
  syntax->allows_parallel_calls = options.tool_choice.allows_parallel_calls;
  syntax->is_call_enforced = may_call && options.tool_choice.mode != ToolChoice::Mode::kAuto;
  syntax->is_content_constrained = content.has_value();

  const bool is_past_reasoning = syntax->start == chat::AnswerStart::kInContent ||
                                 (syntax->start == chat::AnswerStart::kAfterReasoning &&
                                  detected.reasoning.content_headers.empty());
  if (!has_grammar || (!may_call && is_past_reasoning)) return ReplyPlan{syntax, content};
  KVRELAY_ASSIGN_OR_RETURN(Constraint grammar, chat::MakeReplyGrammar(*syntax, options, content));
  return ReplyPlan{syntax, std::move(grammar)};
}

const std::string& ChatFormat::name() const { return parts_->detected.calls.name; }

}  // namespace kvrelay
