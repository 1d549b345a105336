#pragma once

#include <absl/status/statusor.h>

#include <limits>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/model_files.h"
#include "common/base/token.h"

namespace kvrelay {

struct TokenizerParts;

inline constexpr int kNoTokenLimit = std::numeric_limits<int>::max();

// A BPE tokenizer that gives the same ids as Hugging Face's; docs/tokenizers.md says which kinds
// it reads. Immutable and thread-safe.
class Tokenizer {
 public:
  // Reads tokenizer.json, or else vocab.json and merges.txt, and the configuration files that are
  // there. Whatever is malformed or unsupported is refused by name.
  static absl::StatusOr<std::unique_ptr<Tokenizer>> Load(const ModelFiles& files);

  ~Tokenizer();

  // Special tokens that are spelled out in `text` always become their ids; `add_special_tokens`
  // puts the tokenizer's own, such as BOS, around them. Invalid UTF-8 is an error that names the
  // offset. The work ends with OUT_OF_RANGE as soon as the text is known to exceed `max_tokens`.
  absl::StatusOr<std::vector<Token>> Encode(std::string_view text, bool add_special_tokens,
                                            int max_tokens = kNoTokenLimit) const;

  // The result is always valid UTF-8. Ids that the tokenizer lacks decode to nothing.
  std::string Decode(std::span<const Token> tokens, bool skip_special_tokens) const;

  // Returns the bytes that a token adds in the middle of a text. They may be part of a character.
  std::string BytesOf(Token token) const;

  // Whether `skip_special_tokens` skips it.
  bool IsSpecial(Token token) const;

  // The spelling of an added token, or nothing for any other.
  std::string_view AddedSpellingOf(Token token) const;

  // One more than the highest id, added tokens included.
  int vocab_size() const;

  // The configured `eos_token`, if there is one. A model's own files may name more.
  std::span<const Token> eos_tokens() const;

 private:
  friend class ChatTokenizer;
  friend class Detokenizer;

  explicit Tokenizer(std::unique_ptr<const TokenizerParts> parts);

  std::unique_ptr<const TokenizerParts> parts_;
};

}  // namespace kvrelay
