#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <memory>
#include <span>
#include <string>

namespace kvrelay {

struct ChatMessage {
  std::string role;
  std::string content;
  // Empty, or a JSON object of more fields, such as tool_calls.
  std::string fields_json;
};

struct ChatOptions {
  bool add_generation_prompt = true;
  // Empty, or a JSON object of more variables: tools, enable_thinking and the like.
  std::string variables_json;
};

// Turns a conversation into a model's prompt, byte for byte as transformers does.
// Immutable and thread-safe.
class ChatTemplate {
 public:
  // Reads chat_template.jinja, else the chat_template of tokenizer_config.json (a string, or a
  // list of named ones), and special tokens such as bos_token. The result is OK and null if the
  // model has no template: there is no fallback. An unsupported feature fails by name and line.
  static absl::StatusOr<std::unique_ptr<ChatTemplate>> Load(const std::filesystem::path& folder);

  ~ChatTemplate();

  // The prompt holds whatever BOS token the model wants, so encode it without adding one.
  // A conversation that the template refuses, and bad variables, give INVALID_ARGUMENT.
  absl::StatusOr<std::string> Render(std::span<const ChatMessage> messages,
                                     const ChatOptions& options) const;

 private:
  struct Parts;
  explicit ChatTemplate(std::unique_ptr<const Parts> parts);

  std::unique_ptr<const Parts> parts_;
};

}  // namespace kvrelay
