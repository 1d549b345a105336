// The input is a text to encode, and as pairs of bytes, ids to decode.
#include "common/base/utf8.h"
#include "common/text/tokenizer.h"
#include "tests/fuzz/fuzz.h"
#include "tests/support/files.h"

namespace kvrelay::test {
namespace {

// Some are ids that the tokenizers lack.
std::vector<Token> IdsOf(std::string_view input) {
  std::vector<Token> ids;
  for (; input.size() >= 2; input.remove_prefix(2))
    ids.push_back((static_cast<uint8_t>(input[0]) + 256 * static_cast<uint8_t>(input[1])) % 700 -
                  1);
  return ids;
}

}  // namespace

void Fuzz(std::string_view input) {
  static const auto byte_level = Tokenizer::Load(DataPath("tokenizers/byte_level")).value();
  static const auto sentencepiece = Tokenizer::Load(DataPath("tokenizers/sentencepiece")).value();
  for (const Tokenizer* tokenizer : {byte_level.get(), sentencepiece.get()}) {
    KVRELAY_CHECK(!FindInvalidUtf8(tokenizer->Decode(IdsOf(input), input.size() % 2 == 1)));
    const auto tokens = tokenizer->Encode(input, /*add_special_tokens=*/false);
    KVRELAY_CHECK(tokens.ok() == (ToValidUtf8(input) == input));
    if (!tokens.ok()) continue;
    // SentencePiece reads U+2581 as a space, and adds one after a special token.
    const bool is_lossless = tokenizer == byte_level.get() ||
                             (input.find("▁") == input.npos && input.find('<') == input.npos);
    const std::string decoded = tokenizer->Decode(*tokens, /*skip_special_tokens=*/false);
    KVRELAY_CHECK(decoded == input || !is_lossless);
  }
}

}  // namespace kvrelay::test
