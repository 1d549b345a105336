#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/base/token.h"
#include "common/text/sourced_text.h"
#include "common/text/tokenizer.h"

namespace kvrelay {

// What a chat template reveals about which added tokens are control tokens.
struct ChatMarkup {
  // The template's raw text and string constants.
  std::vector<std::string> literals;
  // The text that the template writes to end an answer and open the turn of another role.
  std::vector<std::string> turn_breaks;
  // `chat_control_tokens` of tokenizer_config.json. If it is given, the literals are not consulted.
  std::optional<std::vector<std::string>> listed_tokens;
};

// Tokenises rendered chats so that only the template, and never a message, can write a control
// token. A control token is a special token, or an added token that the template's markup uses.
// Immutable and thread-safe.
//
// There is one exception. The text of an answer includes added tokens that are not special, such as
// <think>. When the answer is sent back, these become ids again, unless they would end a turn.
class ChatTokenizer {
 public:
  enum class Position { kStartsText, kContinuesText };

  // `tokenizer` must outlive this.
  ChatTokenizer(const Tokenizer& tokenizer, const ChatMarkup& markup);
  ~ChatTokenizer();

  // `chat` must be valid UTF-8. If it starts a text and its messages hold no control tokens, the
  // result is that of Tokenizer::Encode() without a BOS token. `max_tokens` works as it does there.
  absl::StatusOr<std::vector<Token>> Encode(const SourcedText& chat, Position position,
                                            int max_tokens = kNoTokenLimit) const;

 private:
  struct ControlTokens;
  class Writer;

  const TokenizerParts& parts_;
  std::unique_ptr<const ControlTokens> control_;
  std::vector<Token> line_break_;  // The tokens of a text that is only "\n".
};

}  // namespace kvrelay
