#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/functional/function_ref.h>
#include <absl/status/status.h>

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common/base/token.h"

namespace kvrelay {

// A token that is found in text as a whole, before BPE.
struct AddedToken {
  Token id = 0;
  std::string content;
  std::string spelling;      // The content as its file has it, before any normalisation.
  bool special = false;      // Decoding can skip it.
  bool normalized = false;   // It is looked for in normalised text.
  bool lstrip = false;       // It absorbs the whitespace before it.
  bool rstrip = false;       // It absorbs the whitespace after it.
  bool single_word = false;  // It does not match inside a word.
};

// An added token, or the text between two.
struct TextSegment {
  std::string_view text;
  std::optional<Token> token;
  bool starts_text = false;
};

// Finds tokens by their text. Thread-safe once they are all inserted.
class TokenTrie {
 public:
  // `text` must not be empty.
  void Insert(std::string_view text, Token id);

  struct Match {
    size_t offset;
    Token id;
  };

  // Returns the leftmost match at `from` or later, and the longest of those that start there.
  std::optional<Match> Find(std::string_view text, size_t from) const;

 private:
  std::optional<Token> LongestPrefix(std::string_view text) const;

  std::array<bool, 256> is_first_byte_ = {};                 // Spares most bytes a hash look-up.
  absl::flat_hash_map<std::pair<int, char>, int> children_;  // By node and byte.
  std::vector<std::optional<Token>> ids_ = {std::nullopt};   // By node; 0 is the root.
};

// A tokenizer's added tokens. Thread-safe once they are all added.
class AddedTokens {
 public:
  using Sink = absl::FunctionRef<absl::Status(const TextSegment&)>;

  // The id must be new. The content must not be empty, and must be normalised if `normalized`.
  void Add(AddedToken token);

  const AddedToken* Find(Token id) const;
  const absl::flat_hash_map<Token, AddedToken>& by_id() const { return tokens_; }

  // Split valid UTF-8 at the added tokens: the first at those without `normalized`, the second at
  // those with it. The leftmost match wins, then the longest. No segment is empty. They stop at the
  // first failure of `sink`.
  absl::Status SplitRaw(std::string_view text, Sink sink) const { return Split(raw_, text, sink); }
  absl::Status SplitNormalized(std::string_view text, Sink sink) const {
    return Split(normalized_, text, sink);
  }

 private:
  absl::Status Split(const TokenTrie& trie, std::string_view text, Sink sink) const;

  absl::flat_hash_map<Token, AddedToken> tokens_;
  TokenTrie raw_;
  TokenTrie normalized_;
};

}  // namespace kvrelay
