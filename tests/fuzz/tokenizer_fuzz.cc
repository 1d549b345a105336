// The input's parts are tokenizer.json, tokenizer_config.json, special_tokens_map.json and a text.
#include "common/base/utf8.h"
#include "common/text/tokenizer.h"
#include "tests/fuzz/fuzz.h"
#include "tests/support/files.h"

namespace kvrelay::test {

void Fuzz(std::string_view input) {
  static const TempDir folder;
  for (const char* name : {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"})
    WriteFile(folder / name, TakePart(input));
  const auto loaded = Tokenizer::Load(folder.path());
  if (!loaded.ok()) return;
  const Tokenizer& tokenizer = **loaded;
  const auto tokens = tokenizer.Encode(input, /*add_special_tokens=*/true);
  if (!tokens.ok()) return;
  for (const Token token : *tokens) KVRELAY_CHECK(token >= 0 && token < tokenizer.vocab_size());
  KVRELAY_CHECK(!FindInvalidUtf8(tokenizer.Decode(*tokens, /*skip_special_tokens=*/false)));
}

}  // namespace kvrelay::test
