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

// What a chat template shows about which added tokens give a chat its structure.
struct ChatMarkup {
  // The template's raw text and string constants.
  std::vector<std::string> literals;
  // What it writes to end an answer and to open the turn of another role.
  std::vector<std::string> turn_breaks;
  // `chat_control_tokens` of tokenizer_config.json, which takes the place of the literals.
  std::optional<std::vector<std::string>> listed_tokens;
};

// Tokenises rendered chats so that only the template can write a control token: a special token, or
// an added token of the markup. Immutable and thread-safe.
//
// There is one exception. The text of an answer holds the added tokens that are not special, such
// as <think>, so these become ids again when the answer is sent back, unless they break a turn.
class ChatTokenizer {
 public:
  enum class Position { kStartsText, kContinuesText };

  // `tokenizer` must outlive this.
  ChatTokenizer(const Tokenizer& tokenizer, const ChatMarkup& markup);
  ~ChatTokenizer();

  // `chat` must be valid UTF-8. If it starts a text, and no control token in it has to stay text,
  // it gets the tokens of Tokenizer::Encode() without a BOS token. `max_tokens` works as it does
  // there.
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
