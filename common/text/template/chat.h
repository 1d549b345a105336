// A conversation, in no protocol's and no model's terms.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace kvrelay {

struct ToolCall {
  std::string id;
  std::string name;
  std::string arguments;  // Should be a JSON object, but a model may have been cut off.

  bool operator==(const ToolCall&) const = default;
};

struct ChatMessage {
  std::string role;
  std::string content;
  // The content as a list of text parts, or as null. With either, `content` is empty.
  std::vector<std::string> parts;
  bool content_is_null = false;
  std::optional<std::string> name;  // Of the speaker, or of the tool whose result this is.

  // Only for an answer.
  std::optional<std::string> reasoning;
  std::vector<ToolCall> tool_calls;
  // Only for a tool's result.
  std::optional<std::string> tool_call_id;

  bool operator==(const ChatMessage&) const = default;
};

// A function that the model may call.
struct Tool {
  std::string name;
  std::optional<std::string> description;
  std::string parameters_json;  // A JSON schema of an object. Empty if there are no parameters.
  bool is_strict = false;       // Whether a grammar holds the arguments to that schema.

  bool operator==(const Tool&) const = default;
};

struct ToolChoice {
  // With kNone the model sees the tools, and whatever it writes is text.
  enum class Mode { kAuto, kNone, kRequired, kNamed };

  Mode mode = Mode::kAuto;
  std::string name;  // For kNamed.
  bool allows_parallel_calls = true;
};

struct ChatOptions {
  bool add_generation_prompt = true;
  // Empty, or a JSON object of more variables for the template, such as enable_thinking. They
  // override those that the fields below set.
  std::string variables_json;
  // Treats the whole prompt as the template's own text, so that control tokens in messages take
  // effect.
  bool parse_control_tokens = false;
  // Ends the prompt within the last message, so that the output continues it. It overrides
  // `add_generation_prompt`.
  bool continue_final_message = false;

  std::vector<Tool> tools;
  ToolChoice tool_choice;
  // Such as "low" or "high". "none" turns reasoning off, and empty leaves it to the model.
  std::string reasoning_effort;

  bool may_call() const { return !tools.empty() && tool_choice.mode != ToolChoice::Mode::kNone; }
};

}  // namespace kvrelay
