#pragma once

#include <absl/status/status.h>

#include <cstddef>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "common/text/pipeline/parts.h"

namespace kvrelay {

// Encodes one text into tokens. Each word passes through all stages before the next is cut, so a
// text that exceeds `max_tokens` fails with OUT_OF_RANGE after little more work than that many
// tokens take. All text must be valid UTF-8.
class Encoding {
 public:
  // `parts` must outlive the encoding.
  Encoding(const TokenizerParts& parts, size_t max_tokens)
      : parts_(parts), max_tokens_(max_tokens) {}

  // These two treat `text` as the start of a text, to which some tokenizers add a space.
  absl::Status AppendText(std::string_view text);
  absl::Status AppendTextWithoutAddedTokens(std::string_view text);

  absl::Status AppendTokens(std::span<const Token> tokens);

  std::span<const Token> tokens() const { return tokens_; }
  std::vector<Token> TakeTokens() && { return std::move(tokens_); }

  // The added tokens that AppendText() has found.
  std::span<const Token> matches() const { return matches_; }

  size_t num_tokens_left() const { return max_tokens_ - tokens_.size(); }

 private:
  absl::Status AppendMatch(Token token);
  // Appends a segment that lies between the added tokens of the raw text.
  absl::Status AppendRawSegment(const TextSegment& segment);
  absl::Status AppendNormalized(Word text);
  absl::Status TooManyTokens() const;

  const TokenizerParts& parts_;
  const size_t max_tokens_;
  std::vector<Token> tokens_;
  std::vector<Token> matches_;
};

}  // namespace kvrelay
