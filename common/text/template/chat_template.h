#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "common/base/model_files.h"
#include "common/text/chat_tokenizer.h"
#include "common/text/sourced_text.h"
#include "common/text/template/chat.h"

namespace kvrelay {

// Turns a conversation into a model's prompt, byte for byte as transformers does.
// Immutable and thread-safe.
class ChatTemplate {
 public:
  // Reads chat_template.jinja, or else the chat_template of tokenizer_config.json (a string, or a
  // list of named ones), and special tokens such as bos_token. The result is OK and null if the
  // model has no template: there is no fallback. An unsupported feature is reported by name and
  // line. That happens here if a chat of one question reaches it, and otherwise in the chats that
  // do.
  static absl::StatusOr<std::unique_ptr<ChatTemplate>> Load(const ModelFiles& files);

  ~ChatTemplate();

  // The prompt holds whatever BOS token the model wants, and is meant for a ChatTokenizer.
  // A conversation that the template refuses, and bad variables, give INVALID_ARGUMENT.
  // `contents` is for callers that add markup to messages. It is empty or has a text for each
  // message, which stands for the message's content unless it is empty.
  absl::StatusOr<SourcedText> Render(std::span<const ChatMessage> messages,
                                     const ChatOptions& options,
                                     std::span<const SourcedText> contents = {}) const;

  const ChatMarkup& markup() const;

 private:
  struct Parts;
  explicit ChatTemplate(std::unique_ptr<const Parts> parts);

  std::unique_ptr<const Parts> parts_;
};

}  // namespace kvrelay
