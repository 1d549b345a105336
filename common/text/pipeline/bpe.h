#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>
#include <absl/status/status.h>

#include <array>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "common/base/token.h"
#include "common/text/pipeline/vocabulary.h"

namespace kvrelay {

// Byte-pair encoding of single words. Thread-safe once its merges are added.
class Bpe {
 public:
  struct Options {
    // A character outside the vocabulary becomes tokens like "<0xE2>" if `byte_fallback` is set
    // and they exist, or else `unknown`, or else nothing.
    bool byte_fallback = false;
    std::optional<Token> unknown;
    bool fuse_unknown = false;   // A run of such characters is one `unknown`.
    bool ignore_merges = false;  // A word that is in the vocabulary is one token.
  };

  Bpe() = default;
  Bpe(Vocabulary vocabulary, const Options& options);

  // Merges that are added earlier apply first.
  absl::Status AddMerge(std::string_view left, std::string_view right);

  // Appends the tokens of `word`, which must be valid UTF-8, in O(n log n) time. Gives up and
  // returns false once `tokens` is sure to grow past `max_tokens`.
  bool Encode(std::string_view word, size_t max_tokens, std::vector<Token>& tokens) const;

  const Vocabulary& vocabulary() const { return vocabulary_; }

 private:
  struct Merge {
    int rank;
    Token result;
  };

  // A word's tokens before any merge.
  struct Spelling {
    std::vector<Token> tokens;
    // As in Hugging Face, an unknown token is written late: after any byte tokens that follow it.
    bool owes_unknown = false;
  };

  void Spell(std::string_view character, Spelling& spelling) const;
  void SettleUnknown(Spelling& spelling) const;
  bool SpellAsBytes(std::string_view character, std::vector<Token>& tokens) const;
  void AppendMerged(std::span<const Token> spelling, std::vector<Token>& tokens) const;
  const Merge* FindMerge(Token left, Token right) const;
  // Returns false if no merge can ever join two neighbouring tokens, whatever each has become part
  // of.
  bool MayJoin(Token left, Token right) const;

  Vocabulary vocabulary_;
  Options options_;
  std::array<std::optional<Token>, 256> byte_tokens_;  // Empty without byte fallback.
  absl::flat_hash_map<std::pair<Token, Token>, Merge> merges_;
  int num_merges_ = 0;
  // For each merge, the last character of its left token and the first of its right.
  absl::flat_hash_set<std::pair<char32_t, char32_t>> seams_;
  size_t max_merged_characters_ = 1;  // In the longest token that a merge makes.
};

}  // namespace kvrelay
