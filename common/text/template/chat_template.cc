#include "common/text/template/chat_template.h"

#include <absl/strings/ascii.h>

#include <map>
#include <optional>
#include <utility>

#include "common/base/json_string.h"
#include "common/base/status.h"
#include "common/text/template/conversation.h"
#include "common/text/template/probes.h"
#include "common/text/template/template.h"
#include "common/text/template/template_files.h"

namespace kvrelay {
namespace {

using jinja::Dict;
using jinja::Runtime;

using SpecialTokens = std::map<std::string, std::string>;

// The variables with which a template for tools is probed.
constexpr char kOneTool[] =
    R"({"tools": [{"type": "function", "function": {"name": "f", "description": "",)"
    R"( "parameters": {"type": "object", "properties": {}, "required": []}}}]})";

// Returns every variable except the messages. The result points into `special_tokens`.
absl::StatusOr<Dict> ReadVariables(Runtime& runtime, const SpecialTokens& special_tokens,
                                   const ChatOptions& options) {
  Dict variables;
  for (const auto& [name, text] : special_tokens) variables.Set(name, jinja::String{text});
  variables.Set("add_generation_prompt",
                options.add_generation_prompt && !options.continue_final_message);
  variables.Set("tools", jinja::None{});
  variables.Set("documents", jinja::None{});
  KVRELAY_RETURN_IF_ERROR(jinja::AddTools(runtime, options.tools, variables));
  if (!options.reasoning_effort.empty()) {
    KVRELAY_RETURN_IF_ERROR(jinja::AddVariables(
        runtime, Cat(R"({"reasoning_effort": )", JsonString(options.reasoning_effort), "}"),
        variables));
    variables.Set("enable_thinking", options.reasoning_effort != "none");
  }
  KVRELAY_RETURN_IF_ERROR(Annotate(jinja::AddVariables(runtime, options.variables_json, variables),
                                   "chat template variables"));
  return variables;
}

// One of a model's templates, and what the probes have found out about it.
struct ProbedTemplate {
  jinja::Template program;
  jinja::ContentSupportByRole support;
};

// Also adds what the template writes to `markup`.
absl::StatusOr<ProbedTemplate> LoadTemplate(const TemplateFiles::Source& source,
                                            const SpecialTokens& special_tokens,
                                            const ChatOptions& options, ChatMarkup& markup) {
  const absl::StatusOr<jinja::Template> program = jinja::Template::Parse(source.text);
  if (!program.ok()) return Annotate(program.status(), source.origin);
  const auto render =
      [&](std::span<const ChatMessage> messages,
          const jinja::ContentSupportByRole& support) -> absl::StatusOr<SourcedText> {
    Runtime runtime;
    KVRELAY_ASSIGN_OR_RETURN(Dict variables, ReadVariables(runtime, special_tokens, options));
    KVRELAY_ASSIGN_OR_RETURN(const jinja::Sequence conversation,
                             ToValue(runtime, messages, support, {}));
    variables.Set("messages", conversation);
    return program->Render(runtime, variables);
  };
  const auto probe = [&](std::span<const ChatMessage> messages,
                         const jinja::ContentSupportByRole& support) {
    return std::string(render(messages, support).value_or(SourcedText()).text());
  };
  ProbedTemplate loaded{*program, jinja::ProbeContentSupport(probe)};

  // A template that cannot render even the simplest chat fails now, at start-up.
  const ChatMessage question{"user", "a"};
  const absl::Status status = render({&question, 1}, loaded.support).status();
  if (absl::IsUnimplemented(status)) return Annotate(status, source.origin);

  markup.literals.insert(markup.literals.end(), program->literals().begin(),
                         program->literals().end());
  for (std::string& text : jinja::ProbeTurnBreaks(probe, loaded.support)) {
    markup.turn_breaks.push_back(std::move(text));
  }
  return loaded;
}

// Tries the forms of the messages until the template takes one. They share the limits of `runtime`.
absl::StatusOr<SourcedText> RenderInAnyForm(Runtime& runtime, const ProbedTemplate& chosen,
                                            std::span<const ChatMessage> messages,
                                            std::span<const SourcedText> contents, Dict variables) {
  // The attempt that got furthest has most likely failed for a reason other than its form.
  absl::Status failure;
  size_t most_steps = 0;
  for (const jinja::MessageForm& form : jinja::FormsFor(messages)) {
    const absl::StatusOr<jinja::Sequence> conversation =
        ToValue(runtime, messages, chosen.support, form, contents);
    if (!conversation.ok()) return failure.ok() ? conversation.status() : failure;
    variables.Set("messages", *conversation);
    const size_t steps_before = runtime.num_steps();
    absl::StatusOr<SourcedText> prompt = chosen.program.Render(runtime, variables);
    if (prompt.ok()) return prompt;
    if (const size_t num_steps = runtime.num_steps() - steps_before;
        failure.ok() || num_steps > most_steps) {
      failure = InvalidArgument("chat template: ", prompt.status().message());
      most_steps = num_steps;
    }
  }
  return failure;
}

// As in transformers, a message is continued by rendering it with a mark at its end, and cutting
// the prompt there. The mark's last space reveals whether the template trims the message.
constexpr std::string_view kEndMark = "KVRELAY_END_OF_FINAL_MESSAGE ";

absl::StatusOr<SourcedText> RenderUnfinished(Runtime& runtime, const ProbedTemplate& chosen,
                                             std::span<const ChatMessage> messages,
                                             std::span<const SourcedText> contents,
                                             const Dict& variables) {
  if (messages.empty() || messages.back().content_is_null) {
    return InvalidArgument("continue_final_message needs a last message that has content");
  }
  std::vector<ChatMessage> marked(messages.begin(), messages.end());
  std::vector<SourcedText> marked_contents(contents.begin(), contents.end());
  ChatMessage& last = marked.back();
  (last.parts.empty() ? last.content : last.parts.back()) += kEndMark;
  if (!contents.empty() && !contents.back().text().empty()) {
    marked_contents.back().Append(kEndMark, Source::kClient);
  }
  KVRELAY_ASSIGN_OR_RETURN(const SourcedText prompt,
                           RenderInAnyForm(runtime, chosen, marked, marked_contents, variables));
  const std::string& text = prompt.text();
  size_t end = text.rfind(kEndMark.substr(0, kEndMark.size() - 1));
  if (end == std::string::npos) {
    return InvalidArgument("continue_final_message: the chat template leaves out the last message");
  }
  if (text.compare(end, kEndMark.size(), kEndMark) != 0) {
    while (end > 0 && absl::ascii_isspace(text[end - 1])) --end;
  }
  return prompt.Before(end);
}

}  // namespace

struct ChatTemplate::Parts {
  ProbedTemplate standard;
  std::optional<ProbedTemplate> tool_use;  // Used instead when a request has tools.
  SpecialTokens special_tokens;
  ChatMarkup markup;
};

ChatTemplate::ChatTemplate(std::unique_ptr<const Parts> parts) : parts_(std::move(parts)) {}
ChatTemplate::~ChatTemplate() = default;

absl::StatusOr<std::unique_ptr<ChatTemplate>> ChatTemplate::Load(const ModelFiles& files) {
  KVRELAY_ASSIGN_OR_RETURN(TemplateFiles found, ReadTemplateFiles(files));
  if (found.templates.empty()) return std::unique_ptr<ChatTemplate>();
  if (!found.templates.contains("default")) {
    return InvalidArgument(files.location().string(), " has a chat template named '",
                           found.templates.begin()->first,
                           "' but none named 'default'; put one in chat_template.jinja");
  }
  ChatMarkup markup{.listed_tokens = std::move(found.control_tokens)};
  KVRELAY_ASSIGN_OR_RETURN(ProbedTemplate standard, LoadTemplate(found.templates["default"],
                                                                 found.special_tokens, {}, markup));
  std::optional<ProbedTemplate> tool_use;
  if (found.templates.contains("tool_use")) {
    KVRELAY_ASSIGN_OR_RETURN(tool_use,
                             LoadTemplate(found.templates["tool_use"], found.special_tokens,
                                          {.variables_json = kOneTool}, markup));
  }
  Parts parts{std::move(standard), std::move(tool_use), std::move(found.special_tokens),
              std::move(markup)};
  return std::unique_ptr<ChatTemplate>(new ChatTemplate(std::make_unique<Parts>(std::move(parts))));
}

absl::StatusOr<SourcedText> ChatTemplate::Render(std::span<const ChatMessage> messages,
                                                 const ChatOptions& options,
                                                 std::span<const SourcedText> contents) const {
  Runtime runtime;
  KVRELAY_ASSIGN_OR_RETURN(const Dict variables,
                           ReadVariables(runtime, parts_->special_tokens, options));
  const bool use_tools = parts_->tool_use && !variables.Find("tools")->Is<jinja::None>();
  const ProbedTemplate& chosen = use_tools ? *parts_->tool_use : parts_->standard;
  KVRELAY_ASSIGN_OR_RETURN(SourcedText prompt,
                           options.continue_final_message
                               ? RenderUnfinished(runtime, chosen, messages, contents, variables)
                               : RenderInAnyForm(runtime, chosen, messages, contents, variables));
  if (!options.parse_control_tokens) return prompt;
  SourcedText trusted;
  trusted.Append(prompt.text(), Source::kTemplate);
  return trusted;
}

const ChatMarkup& ChatTemplate::markup() const { return parts_->markup; }

}  // namespace kvrelay
