#include "common/text/pipeline/bpe.h"

#include <absl/strings/ascii.h>

#include <cstddef>
#include <cstdint>
#include <queue>
#include <string>
#include <tuple>

#include "common/base/status.h"
#include "common/text/utf8.h"

namespace kvrelay {
namespace {

constexpr Token kMergedAway = -1;

// A node in the linked list of a word's tokens.
struct Symbol {
  Token token;
  ptrdiff_t previous;
  ptrdiff_t next;
};

// A merge of the symbol at `left` with the next. It goes stale when either of them changes.
struct Candidate {
  int rank;
  Token result;
  ptrdiff_t left;

  // The top of a heap is the lowest rank, and of those the leftmost.
  bool operator<(const Candidate& other) const {
    return std::tie(rank, left) > std::tie(other.rank, other.left);
  }
};

}  // namespace

Bpe::Bpe(Vocabulary vocabulary, const Options& options)
    : vocabulary_(std::move(vocabulary)), options_(options) {
  if (!options_.byte_fallback) return;
  for (int byte = 0; byte < 256; ++byte) {
    const std::string hex = absl::AsciiStrToUpper(absl::StrCat(absl::Hex(byte, absl::kZeroPad2)));
    byte_tokens_[byte] = vocabulary_.Find(Cat("<0x", hex, ">"));
  }
}

absl::Status Bpe::AddMerge(std::string_view left, std::string_view right) {
  const std::string joined = Cat(left, right);
  const std::string_view texts[] = {left, right, joined};
  Token ids[3];
  for (int i = 0; i < 3; ++i) {
    const std::optional<Token> id = vocabulary_.Find(texts[i]);
    if (!id) {
      return InvalidArgument("the merge of \"", left, "\" and \"", right, "\" needs the token \"",
                             texts[i], "\", which is not in the vocabulary");
    }
    ids[i] = *id;
  }
  merges_[{ids[0], ids[1]}] = {num_merges_++, ids[2]};
  return absl::OkStatus();
}

void Bpe::Encode(std::string_view word, std::vector<Token>& tokens) const {
  if (options_.ignore_merges) {
    if (const std::optional<Token> whole = vocabulary_.Find(word)) return tokens.push_back(*whole);
  }
  const std::vector<Token> spelling = Spell(word);
  const ptrdiff_t end = std::ssize(spelling);
  std::vector<Symbol> symbols(end);
  for (ptrdiff_t i = 0; i < end; ++i) symbols[i] = {spelling[i], i - 1, i + 1};

  const auto merge_at = [&](ptrdiff_t left) -> const Merge* {
    if (left < 0 || symbols[left].next == end) return nullptr;
    return FindMerge(symbols[left].token, symbols[symbols[left].next].token);
  };
  std::priority_queue<Candidate> candidates;
  const auto propose = [&](ptrdiff_t left) {
    if (const Merge* merge = merge_at(left)) candidates.push({merge->rank, merge->result, left});
  };
  for (ptrdiff_t i = 0; i < end; ++i) propose(i);

  while (!candidates.empty()) {
    const Candidate candidate = candidates.top();
    candidates.pop();
    const Merge* merge = merge_at(candidate.left);
    if (merge == nullptr || merge->result != candidate.result) continue;
    Symbol& left = symbols[candidate.left];
    Symbol& right = symbols[left.next];
    left.token = merge->result;
    left.next = right.next;
    right.token = kMergedAway;
    if (left.next != end) symbols[left.next].previous = candidate.left;
    propose(left.previous);
    propose(candidate.left);
  }
  for (ptrdiff_t i = 0; i != end; i = symbols[i].next) tokens.push_back(symbols[i].token);
}

std::vector<Token> Bpe::Spell(std::string_view word) const {
  std::vector<Token> tokens;
  tokens.reserve(word.size());
  // As in Hugging Face, an unknown token is written late: after any byte tokens that follow it.
  bool owes_unknown = false;
  const auto settle_unknown = [&] {
    if (std::exchange(owes_unknown, false)) tokens.push_back(*options_.unknown);
  };
  while (!word.empty()) {
    const std::string_view character = FirstCharacter(word);
    word.remove_prefix(character.size());
    if (const std::optional<Token> id = vocabulary_.Find(character)) {
      settle_unknown();
      tokens.push_back(*id);
    } else if (!SpellAsBytes(character, tokens) && options_.unknown) {
      if (!options_.fuse_unknown) settle_unknown();
      owes_unknown = true;
    }
  }
  settle_unknown();
  return tokens;
}

bool Bpe::SpellAsBytes(std::string_view character, std::vector<Token>& tokens) const {
  for (const uint8_t byte : character) {
    if (!byte_tokens_[byte]) return false;
  }
  for (const uint8_t byte : character) tokens.push_back(*byte_tokens_[byte]);
  return true;
}

const Bpe::Merge* Bpe::FindMerge(Token left, Token right) const {
  const auto merge = merges_.find({left, right});
  return merge == merges_.end() ? nullptr : &merge->second;
}

}  // namespace kvrelay
