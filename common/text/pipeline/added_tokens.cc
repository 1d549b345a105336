#include "common/text/pipeline/added_tokens.h"

#include <algorithm>

#include "common/text/pipeline/unicode.h"
#include "common/text/utf8.h"

namespace kvrelay {
namespace {

bool TouchesWord(std::string_view before, std::string_view after) {
  return (!before.empty() && IsWordCharacter(CodePointOf(LastCharacter(before)))) ||
         (!after.empty() && IsWordCharacter(CodePointOf(FirstCharacter(after))));
}

// Moves `offset` back over whitespace, but not past `limit`.
size_t SkipWhitespaceBack(std::string_view text, size_t offset, size_t limit) {
  while (offset > limit) {
    const std::string_view character = LastCharacter(text.substr(0, offset));
    if (!IsWhitespace(CodePointOf(character))) break;
    offset -= character.size();
  }
  return std::max(offset, limit);
}

size_t SkipWhitespace(std::string_view text, size_t offset) {
  while (offset < text.size()) {
    const std::string_view character = FirstCharacter(text.substr(offset));
    if (!IsWhitespace(CodePointOf(character))) break;
    offset += character.size();
  }
  return offset;
}

}  // namespace

void AddedTokens::Trie::Insert(std::string_view text, Token id) {
  int node = 0;
  for (const char byte : text) {
    const auto [child, is_new] = children_.try_emplace({node, byte}, ids_.size());
    if (is_new) ids_.emplace_back();
    node = child->second;
  }
  ids_[node] = id;
}

std::optional<Token> AddedTokens::Trie::LongestPrefix(std::string_view text) const {
  std::optional<Token> longest;
  int node = 0;
  for (const char byte : text) {
    const auto child = children_.find({node, byte});
    if (child == children_.end()) break;
    node = child->second;
    if (ids_[node]) longest = ids_[node];
  }
  return longest;
}

void AddedTokens::Add(AddedToken token) {
  const Token id = token.id;
  (token.normalized ? normalized_ : raw_).Insert(token.content, id);
  tokens_.emplace(id, std::move(token));
}

const AddedToken* AddedTokens::Find(Token id) const {
  const auto token = tokens_.find(id);
  return token == tokens_.end() ? nullptr : &token->second;
}

std::vector<Segment> AddedTokens::Split(const Trie& trie, std::string_view text) const {
  std::vector<Segment> segments;
  const auto emit = [&](size_t begin, size_t end, std::optional<Token> token) {
    if (begin < end) segments.push_back({text.substr(begin, end - begin), token, begin == 0});
  };
  size_t covered = 0;
  size_t whitespace_end = 0;  // Kept so that no run of whitespace is walked twice.
  for (size_t offset = 0; offset < text.size();) {
    const std::optional<Token> id = trie.LongestPrefix(text.substr(offset));
    if (!id) {
      ++offset;
      continue;
    }
    const AddedToken& token = *Find(*id);
    size_t begin = offset;
    size_t end = offset + token.content.size();
    // As in Hugging Face, the search goes on from here even if the match is dropped or widened.
    offset = end;
    if (token.single_word && TouchesWord(text.substr(0, begin), text.substr(end))) continue;
    if (token.lstrip) begin = SkipWhitespaceBack(text, begin, covered);
    if (token.rstrip) end = whitespace_end = SkipWhitespace(text, std::max(end, whitespace_end));
    emit(covered, begin, std::nullopt);
    emit(begin, end, id);
    covered = end;
  }
  emit(covered, text.size(), std::nullopt);
  return segments;
}

}  // namespace kvrelay
