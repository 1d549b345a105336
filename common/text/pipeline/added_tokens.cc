#include "common/text/pipeline/added_tokens.h"

#include <algorithm>
#include <cstdint>

#include "common/base/status.h"
#include "common/base/utf8.h"
#include "common/text/pipeline/unicode.h"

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

void TokenTrie::Insert(std::string_view text, Token id) {
  is_first_byte_[static_cast<uint8_t>(text[0])] = true;
  int node = 0;
  for (const char byte : text) {
    const auto [child, is_new] = children_.try_emplace({node, byte}, ids_.size());
    if (is_new) ids_.emplace_back();
    node = child->second;
  }
  ids_[node] = id;
}

std::optional<TokenTrie::Match> TokenTrie::Find(std::string_view text, size_t from) const {
  if (children_.empty()) return std::nullopt;
  for (size_t offset = from; offset < text.size(); ++offset) {
    if (!is_first_byte_[static_cast<uint8_t>(text[offset])]) continue;
    if (const std::optional<Token> id = LongestPrefix(text.substr(offset)))
      return Match{offset, *id};
  }
  return std::nullopt;
}

std::optional<Token> TokenTrie::LongestPrefix(std::string_view text) const {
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

absl::Status AddedTokens::Split(const TokenTrie& trie, std::string_view text, Sink sink) const {
  const auto emit = [&](size_t begin, size_t end, std::optional<Token> token) {
    return begin < end ? sink({text.substr(begin, end - begin), token, begin == 0})
                       : absl::OkStatus();
  };
  size_t covered = 0;
  size_t whitespace_end = 0;  // Kept so that no run of whitespace is walked twice.
  size_t offset = 0;
  while (const std::optional<TokenTrie::Match> match = trie.Find(text, offset)) {
    const AddedToken& token = *Find(match->id);
    size_t begin = match->offset;
    size_t end = begin + token.content.size();
    // As in Hugging Face, the search goes on from here even if the match is dropped or widened.
    offset = end;
    if (token.single_word && TouchesWord(text.substr(0, begin), text.substr(end))) continue;
    if (token.lstrip) begin = SkipWhitespaceBack(text, begin, covered);
    if (token.rstrip) end = whitespace_end = SkipWhitespace(text, std::max(end, whitespace_end));
    KVRELAY_RETURN_IF_ERROR(emit(covered, begin, std::nullopt));
    KVRELAY_RETURN_IF_ERROR(emit(begin, end, token.id));
    covered = end;
  }
  return emit(covered, text.size(), std::nullopt);
}

}  // namespace kvrelay
