#include "common/grammar/vocabulary.h"

#include <algorithm>
#include <optional>

#include "common/grammar/child_protocol.h"
#include "common/grammar/xgrammar_calls.h"

namespace kvrelay {
namespace {

constexpr char kSpecialMark = '\xFF';

// Table 3-7 of the Unicode standard. States 1 to 3 lack that many bytes. States 4 to 7 follow the
// lead bytes E0, ED, F0 and F4, which narrow the range of the next byte.
std::optional<Utf8State> AdvanceUtf8(Utf8State state, std::string_view bytes) {
  struct Continuation {
    uint8_t min, max;
    Utf8State next;
  };
  static constexpr Continuation kContinuations[kNumUtf8States] = {
      {0x00, 0x7F, 0}, {0x80, 0xBF, 0}, {0x80, 0xBF, 1}, {0x80, 0xBF, 2},
      {0xA0, 0xBF, 1}, {0x80, 0x9F, 1}, {0x90, 0xBF, 2}, {0x80, 0x8F, 2}};
  for (const uint8_t byte : bytes) {
    const Continuation& expected = kContinuations[state];
    if (byte >= expected.min && byte <= expected.max) {
      state = expected.next;
    } else if (state != kBetweenCharacters || byte < 0xC2 || byte > 0xF4) {
      return std::nullopt;
    } else if (byte < 0xE0) {
      state = 1;
    } else if (byte < 0xF0) {
      state = byte == 0xE0 ? 4 : (byte == 0xED ? 5 : 2);
    } else {
      state = byte == 0xF0 ? 6 : (byte == 0xF4 ? 7 : 3);
    }
  }
  return state;
}

// The mark, and then the id in octal, with the bytes F5 to FC as digits.
std::string SpellSpecial(Token token) {
  std::string spelling(1, kSpecialMark);
  for (int shift = 21; shift >= 0; shift -= 3) {
    spelling += static_cast<char>(0xF5 + (token >> shift & 7));
  }
  return spelling;
}

std::vector<std::string> SpellTokens(const Tokenizer& tokenizer, int vocab_size,
                                     const std::vector<Token>& end_tokens) {
  std::vector<std::string> spellings(vocab_size);
  for (Token token = 0; token < std::min(vocab_size, tokenizer.vocab_size()); ++token) {
    if (std::find(end_tokens.begin(), end_tokens.end(), token) != end_tokens.end()) continue;
    std::string bytes = tokenizer.BytesOf(token);
    if (tokenizer.IsSpecial(token)) {
      spellings[token] = SpellSpecial(token);
    } else if (std::all_of(bytes.begin(), bytes.end(), [](uint8_t byte) { return byte < 0xF5; })) {
      spellings[token] = std::move(bytes);
    }
  }
  return spellings;
}

}  // namespace

GrammarVocabulary::GrammarVocabulary(const Tokenizer& tokenizer, int vocab_size,
                                     std::vector<Token> end_tokens)
    : tokenizer(tokenizer),
      end_tokens(std::move(end_tokens)),
      spellings(SpellTokens(tokenizer, vocab_size, this->end_tokens)),
      info(TokenizerInfoOf(spellings)),
      valid_text_or_special((vocab_size + 31) / 32) {
  valid_text.fill(valid_text_or_special);
  std::vector<std::string> specials;
  for (Token token = 0; token < std::min(vocab_size, tokenizer.vocab_size()); ++token) {
    const std::string& spelling = spellings[token];
    if (tokenizer.IsSpecial(token) && !tokenizer.BytesOf(token).empty()) {
      specials.insert(specials.end(), {tokenizer.BytesOf(token), spelling, std::to_string(token)});
    }
    if (spelling.empty()) continue;
    const uint32_t bit = uint32_t{1} << token % 32;
    for (Utf8State state = 0; state < kNumUtf8States; ++state) {
      if (AdvanceUtf8(state, spelling)) valid_text[state][token / 32] |= bit;
    }
    if (spelling[0] == kSpecialMark || AdvanceUtf8(kBetweenCharacters, spelling)) {
      valid_text_or_special[token / 32] |= bit;
    }
  }
  packed = PackStrings(spellings) + PackStrings(specials);
}

Utf8State GrammarVocabulary::After(Utf8State state, Token token) const {
  return AdvanceUtf8(state, spellings[token]).value_or(kBetweenCharacters);
}

}  // namespace kvrelay
