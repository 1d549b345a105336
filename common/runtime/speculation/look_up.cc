#include "common/runtime/speculation/look_up.h"

#include <algorithm>
#include <array>

#include "common/runtime/speculation/grammar_cursor.h"
#include "kernels/sampling_rules.h"

namespace kvrelay {
namespace {

// A draft's kind is the index of the longest of these lengths that its match reaches.
constexpr std::array kKindLengths = {1, 2, 3, 4, 6, 9, 14, 24};
// The last kind is for forced text. It is wrong only if the model spells it with other tokens.
constexpr int kForcedKind = kKindLengths.size();
constexpr Acceptance::Rates kLookUpRates = {0.12F, 0.25F, 0.4F,  0.5F, 0.65F,
                                            0.75F, 0.85F, 0.92F, 0.9F};
constexpr int kLookUpMemory = 48;

constexpr int kMaxMatches = 4;
// Matches that are followed by the same tokens for this long count as one.
constexpr int kDistinctWithin = 4;
// The search is a scan, so this bounds its time.
constexpr int kMaxLookBack = 1 << 15;
// With a window, the search goes back as far as the model sees, but at least this far. Its cost
// then stops growing about when that of attention does.
constexpr int64_t kMinWindowLookBack = 1 << 10;

// The `length` tokens before `next` are also the sequence's last.
struct Match {
  int next = 0;
  int length = 0;
};

// Returns the token `depth` places after a match. Past the sequence's end, the same tokens repeat.
Token Following(std::span<const Token> tokens, Match match, int depth) {
  return tokens[match.next + depth % (std::ssize(tokens) - match.next)];
}

bool GoOnAlike(std::span<const Token> tokens, Match a, Match b) {
  for (int depth = 0; depth < kDistinctWithin; ++depth) {
    if (Following(tokens, a, depth) != Following(tokens, b, depth)) return false;
  }
  return true;
}

// Returns the longest matches first, and of equal ones the latest. Unused elements have length 0.
std::array<Match, kMaxMatches> FindMatches(std::span<const Token> tokens) {
  std::array<Match, kMaxMatches> best;
  const int size = std::ssize(tokens);
  for (int next = size - 1; next > std::max(0, size - kMaxLookBack); --next) {
    if (tokens[next - 1] != tokens.back()) continue;
    Match match{next, 1};
    while (match.length < std::min(next, kKindLengths.back()) &&
           tokens[next - 1 - match.length] == tokens[size - 1 - match.length]) {
      ++match.length;
    }
    if (match.length <= best.back().length) continue;
    // The new match replaces one with the same continuation, or else the worst.
    auto* place = std::find_if(best.begin(), best.end() - 1, [&](Match other) {
      return other.length == 0 || GoOnAlike(tokens, match, other);
    });
    if (match.length <= place->length) continue;
    for (; place != best.begin() && place[-1].length < match.length; --place) *place = place[-1];
    *place = match;
    if (match.length == kKindLengths.back()) break;  // No match can be trusted more.
  }
  return best;
}

int KindOf(int length) {
  return static_cast<int>(std::ranges::upper_bound(kKindLengths, length) - kKindLengths.begin()) -
         1;
}

void AddForcedText(const DraftRequest& request, const Acceptance& acceptance, DraftTree& tree) {
  std::optional<int> node = DraftTree::kRoot;
  for (const Token token : request.grammar->GuessForced(request.max_nodes)) {
    node = tree.Grow(*node, token, kForcedKind, acceptance);
    if (!node) return;
  }
}

}  // namespace

void LookUpDrafts(const DraftRequest& request, DraftState& state) {
  std::span<const Token> tokens = request.tokens();
  if (request.window_capacity) {
    const int64_t look_back = std::max(*request.window_capacity, kMinWindowLookBack);
    tokens = tokens.last(std::min<int64_t>(std::ssize(tokens), look_back));
  }
  if (!state.look_up_acceptance) state.look_up_acceptance.emplace(kLookUpRates, kLookUpMemory);
  Acceptance& acceptance = *state.look_up_acceptance;
  state.looked_up.Renew(request.tokens(), acceptance);
  if (request.grammar) AddForcedText(request, acceptance, state.looked_up.tree);

  for (const Match match : FindMatches(tokens)) {
    std::optional<int> node = DraftTree::kRoot;
    for (int depth = 0; match.length > 0 && node && depth < request.max_nodes; ++depth) {
      const Token token = Following(tokens, match, depth);
      if (token == kNoToken || (depth == 0 && !MaskAllows(request.sample.point, token))) break;
      node = state.looked_up.tree.Grow(*node, token, KindOf(match.length + depth), acceptance);
    }
  }
}

}  // namespace kvrelay
