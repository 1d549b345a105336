#pragma once

#include <absl/status/statusor.h>

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/text/tokenizer.h"

namespace kvrelay {

// The output of an interaction as its caller has it: generated and injected tokens, and their text.
class InteractionOutput {
 public:
  // A place between two tokens. If the caller asked for a place inside a token, `loose_text` is the
  // part of that token's text that stays.
  struct Cut {
    int num_tokens = 0;
    int num_bytes = 0;
    std::string loose_text;
  };

  InteractionOutput(const Tokenizer& tokenizer, bool skip_special_tokens)
      : tokenizer_(tokenizer), skip_special_tokens_(skip_special_tokens) {}

  // `text` is what was sent with the token, which may lag behind it.
  void AddGenerated(Token token, std::string_view text);

  absl::StatusOr<Cut> CutAtToken(int position) const;
  absl::StatusOr<Cut> CutAtByte(int offset) const;
  // Replaces all that follows the cut. Returns the text that now follows it.
  std::string Inject(const Cut& cut, std::span<const Token> tokens);

  const std::vector<Token>& tokens() const { return tokens_; }
  const std::string& text() const { return text_; }
  int num_generated() const { return num_generated_.back(); }

 private:
  // Returns the text of the tokens. `lengths[n]` becomes the number of bytes that the first n
  // spell, or -1 if they end within a character.
  std::string Spell(std::vector<int>& lengths) const;

  const Tokenizer& tokenizer_;
  const bool skip_special_tokens_;
  std::vector<Token> tokens_;
  std::vector<int> num_generated_ = {0};  // For each length of `tokens_`, those not injected.
  std::string text_;
};

}  // namespace kvrelay
