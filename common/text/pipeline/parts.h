#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "common/base/model_files.h"
#include "common/base/token.h"
#include "common/text/pipeline/added_tokens.h"
#include "common/text/pipeline/bpe.h"
#include "common/text/pipeline/normalizer.h"
#include "common/text/pipeline/pre_tokenizer.h"
#include "common/text/pipeline/token_decoder.h"

namespace kvrelay {

// The tokens that the post-processor puts around a text's own.
struct Frame {
  std::vector<Token> before;
  std::vector<Token> after;
};

// The stages of a tokenizer, in the order that text meets them. Immutable once loaded.
struct TokenizerParts {
  AddedTokens added_tokens;
  std::vector<Normalizer> normalizers;
  std::vector<PreTokenizer> pre_tokenizers;
  Bpe bpe;
  Frame frame;
  TokenDecoder decoder;

  std::vector<Token> eos_tokens;
  int vocab_size = 0;

  // How the vocabulary or the added tokens spell `token`, if they have it.
  std::optional<std::string_view> TextOf(Token token) const {
    if (const AddedToken* added = added_tokens.Find(token)) return added->content;
    return bpe.vocabulary().TextOf(token);
  }
};

absl::StatusOr<std::unique_ptr<TokenizerParts>> LoadTokenizerParts(const ModelFiles& files);

}  // namespace kvrelay
