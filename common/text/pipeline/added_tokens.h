#pragma once

#include <absl/container/flat_hash_map.h>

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
  bool special = false;      // Decoding can skip it.
  bool normalized = false;   // It is looked for in normalised text.
  bool lstrip = false;       // It swallows the whitespace before it,
  bool rstrip = false;       // or after it.
  bool single_word = false;  // It does not count inside a word.
};

// An added token, or the text between two.
struct Segment {
  std::string_view text;
  std::optional<Token> token;
  bool starts_text = false;
};

// A tokenizer's added tokens. Thread-safe once they are all added.
class AddedTokens {
 public:
  // The id must be new. The content must not be empty, and must be normalised if `normalized`.
  void Add(AddedToken token);

  const AddedToken* Find(Token id) const;

  // Cut valid UTF-8 at the tokens without `normalized`, and at those with it. The leftmost match
  // wins, then the longest. No segment is empty.
  std::vector<Segment> SplitRaw(std::string_view text) const { return Split(raw_, text); }
  std::vector<Segment> SplitNormalized(std::string_view text) const {
    return Split(normalized_, text);
  }

 private:
  class Trie {
   public:
    void Insert(std::string_view text, Token id);

    // The longest entry that `text` starts with.
    std::optional<Token> LongestPrefix(std::string_view text) const;

   private:
    absl::flat_hash_map<std::pair<int, char>, int> children_;  // By node and byte.
    std::vector<std::optional<Token>> ids_ = {std::nullopt};   // By node; 0 is the root.
  };

  std::vector<Segment> Split(const Trie& trie, std::string_view text) const;

  absl::flat_hash_map<Token, AddedToken> tokens_;
  Trie raw_;
  Trie normalized_;
};

}  // namespace kvrelay
