#pragma once

#include <absl/container/flat_hash_map.h>

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/json.h"
#include "common/text/pipeline/added_tokens.h"
#include "common/text/pipeline/vocabulary.h"

namespace kvrelay {

// Gathers added tokens from a tokenizer's files and numbers them as transformers does.
class AddedTokenReader {
 public:
  // `vocabulary` must outlive the reader.
  explicit AddedTokenReader(const Vocabulary& vocabulary)
      : vocabulary_(vocabulary), next_id_(vocabulary.num_tokens()) {}

  absl::Status ReadTokenizerJson(const Json& file);

  // Call after ReadTokenizerJson(), with tokenizer_config.json and special_tokens_map.json. Either
  // may be empty.
  absl::Status ReadConfig(const Json& config, const Json& special_tokens_map);

  std::span<const AddedToken> tokens() const { return tokens_; }
  std::optional<Token> bos_token() const { return bos_token_; }
  std::optional<Token> eos_token() const { return eos_token_; }

 private:
  // Adds a token and returns its id. A token that is already there keeps its id and takes the new
  // flags, but stays special if it was.
  absl::StatusOr<Token> Add(AddedToken token);

  // Like Add(), for an entry whose file states its id.
  absl::Status AddNumbered(const Json& entry, Token stated_id);
  absl::Status AddDecoderTable(const Json& table);

  // Adds a token that the configuration calls special. One that is already there keeps its flags,
  // except that a role such as `eos_token` makes it special.
  absl::StatusOr<Token> AddSpecial(const Json& entry, bool has_role);
  absl::Status AddSpecials(const Json& list);
  absl::Status AddModelSpecific(std::string_view key, const Json& entry);

  const Vocabulary& vocabulary_;
  Token next_id_;
  std::vector<AddedToken> tokens_;
  absl::flat_hash_map<std::string, size_t> index_of_content_;
  std::optional<Token> bos_token_;
  std::optional<Token> eos_token_;
};

}  // namespace kvrelay
