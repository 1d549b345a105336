#include "common/text/pipeline/bpe.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <queue>
#include <string>
#include <tuple>

#include "common/base/status.h"
#include "common/base/utf8.h"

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

std::pair<char32_t, char32_t> SeamOf(std::string_view left, std::string_view right) {
  return {CodePointOf(LastCharacter(left)), CodePointOf(FirstCharacter(right))};
}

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
  if (!left.empty() && !right.empty()) seams_.insert(SeamOf(left, right));
  max_merged_characters_ = std::max(max_merged_characters_, CountCharacters(joined));
  return absl::OkStatus();
}

bool Bpe::Encode(std::string_view word, size_t max_tokens, std::vector<Token>& tokens) const {
  if (const auto whole = options_.ignore_merges ? vocabulary_.Find(word) : std::nullopt) {
    tokens.push_back(*whole);
    return tokens.size() <= max_tokens;
  }
  // Many tokenizers take a whole text for one word. A long word is merged piece by piece, cut where
  // no merge could reach across, which gives the same tokens and shows early if they are too many.
  constexpr size_t kMinPieceTokens = 64;
  Spelling spelling;
  std::vector<Token>& pending = spelling.tokens;
  pending.reserve(std::min(word.size(), 2 * kMinPieceTokens));
  while (!word.empty()) {
    const std::string_view character = FirstCharacter(word);
    word.remove_prefix(character.size());
    const size_t cut = pending.size();
    Spell(character, spelling);
    if (cut < kMinPieceTokens || cut == pending.size()) continue;
    if (!MayJoin(pending[cut - 1], pending[cut])) {
      AppendMerged(std::span(pending).first(cut), tokens);
      pending.erase(pending.begin(), pending.begin() + cut);
    }
    if (tokens.size() + pending.size() / max_merged_characters_ > max_tokens) return false;
  }
  SettleUnknown(spelling);
  AppendMerged(pending, tokens);
  return tokens.size() <= max_tokens;
}

void Bpe::AppendMerged(std::span<const Token> spelling, std::vector<Token>& tokens) const {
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

void Bpe::Spell(std::string_view character, Spelling& spelling) const {
  if (const std::optional<Token> id = vocabulary_.Find(character)) {
    SettleUnknown(spelling);
    spelling.tokens.push_back(*id);
  } else if (!SpellAsBytes(character, spelling.tokens) && options_.unknown) {
    if (!options_.fuse_unknown) SettleUnknown(spelling);
    spelling.owes_unknown = true;
  }
}

void Bpe::SettleUnknown(Spelling& spelling) const {
  if (std::exchange(spelling.owes_unknown, false)) spelling.tokens.push_back(*options_.unknown);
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

bool Bpe::MayJoin(Token left, Token right) const {
  return seams_.contains(SeamOf(*vocabulary_.TextOf(left), *vocabulary_.TextOf(right)));
}

}  // namespace kvrelay
