#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "common/text/chat_tokenizer.h"
#include "common/text/sourced_text.h"

namespace kvrelay {

struct ChatMessage {
  std::string role;
  std::string content;
  // Empty, or a JSON object of more fields, such as tool_calls. The arguments of a call may be an
  // object, or text that should be JSON.
  std::string fields_json;
  // The content as a list of text parts, or as null. With either, `content` is empty.
  std::vector<std::string> parts;
  bool content_is_null = false;
};

struct ChatOptions {
  bool add_generation_prompt = true;
  // Empty, or a JSON object of more variables: tools, enable_thinking and the like.
  std::string variables_json;
  // Treats the whole prompt as the template's own text, so that control tokens in messages take
  // effect.
  bool parse_control_tokens = false;
};

// Turns a conversation into a model's prompt, byte for byte as transformers does.
// Immutable and thread-safe.
class ChatTemplate {
 public:
  // Reads chat_template.jinja, or else the chat_template of tokenizer_config.json (a string, or a
  // list of named ones), and special tokens such as bos_token. The result is OK and null if the
  // model has no template: there is no fallback. An unsupported feature is reported by name and
  // line. That happens here if a chat of one question reaches it, and otherwise in the chats that
  // do.
  static absl::StatusOr<std::unique_ptr<ChatTemplate>> Load(const std::filesystem::path& folder);

  ~ChatTemplate();

  // The prompt holds whatever BOS token the model wants, and is meant for a ChatTokenizer.
  // A conversation that the template refuses, and bad variables, give INVALID_ARGUMENT.
  absl::StatusOr<SourcedText> Render(std::span<const ChatMessage> messages,
                                     const ChatOptions& options) const;

  const ChatMarkup& markup() const;

 private:
  struct Parts;
  explicit ChatTemplate(std::unique_ptr<const Parts> parts);

  std::unique_ptr<const Parts> parts_;
};

}  // namespace kvrelay
