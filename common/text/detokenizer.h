#pragma once

#include <cstddef>
#include <string>

#include "common/base/token.h"

namespace kvrelay {

class Tokenizer;
struct TokenizerParts;

// Turns one stream of tokens into text, in constant time per token. Every piece is valid UTF-8.
// Not thread-safe. The tokenizer must outlive it.
class Detokenizer {
 public:
  // `continues_text` says that the tokens follow a prompt, so that the leading space of a
  // SentencePiece token is kept. Without it, the pieces add up to Tokenizer::Decode().
  Detokenizer(const Tokenizer& tokenizer, bool skip_special_tokens, bool continues_text);

  // Returns the text that `token` completes, which may be empty.
  std::string Push(Token token);

  // Ends the stream. An unfinished character becomes U+FFFD.
  std::string Flush();

 private:
  // Turns the first `num_bytes` of `unfinished_` into text.
  std::string Release(size_t num_bytes);

  const TokenizerParts* parts_;
  bool skip_special_tokens_;
  bool at_first_token_;
  int num_to_strip_;        // Leading characters that the decoder may still drop.
  std::string unfinished_;  // The first bytes of a character.
};

}  // namespace kvrelay
