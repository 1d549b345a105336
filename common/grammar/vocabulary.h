#pragma once

#include <xgrammar/tokenizer_info.h>

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "common/text/tokenizer.h"

namespace kvrelay {

// Where a text stands within a UTF-8 character.
using Utf8State = uint8_t;
inline constexpr Utf8State kBetweenCharacters = 0;
inline constexpr int kNumUtf8States = 8;

// A model's tokens as grammars see them. Immutable.
//
// The output text leaves out special tokens, so ordinary grammar text must never match one. Each is
// therefore spelled with bytes that UTF-8 does not use, which only a structural tag can name.
struct GrammarVocabulary {
  GrammarVocabulary(const Tokenizer& tokenizer, int vocab_size, std::vector<Token> end_tokens);

  // The state after a token that is valid in `state`.
  Utf8State After(Utf8State state, Token token) const;

  const Tokenizer& tokenizer;
  const std::vector<Token> end_tokens;
  const std::vector<std::string> spellings;  // Empty for a token that no grammar text matches.
  const xgrammar::TokenizerInfo info;

  // For each state, the mask of the ordinary tokens that keep the text valid UTF-8.
  std::array<std::vector<uint32_t>, kNumUtf8States> valid_text;
  // The mask of the tokens that may come between characters, special ones included.
  std::vector<uint32_t> valid_text_or_special;

  // The start of kvrelay-grammar's input.
  std::string packed;
};

}  // namespace kvrelay
