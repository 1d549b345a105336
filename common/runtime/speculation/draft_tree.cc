#include "common/runtime/speculation/draft_tree.h"

#include <algorithm>
#include <numeric>

#include "common/runtime/speculation/grammar_cursor.h"

namespace kvrelay {
namespace {

// An expected rate weighs as much as this many observed drafts.
constexpr float kExpectationWeight = 3;
constexpr float kMinChance = 0.01F;

}  // namespace

Acceptance::Acceptance(const Rates& expected, int memory)
    : expected_(expected), fade_(1 - 1.0F / static_cast<float>(memory)) {}

float Acceptance::RateOf(int kind) const {
  return (num_right_[kind] + kExpectationWeight * expected_[kind]) /
         (num_tried_[kind] + kExpectationWeight);
}

void Acceptance::Record(int kind, bool was_right) {
  num_right_[kind] = num_right_[kind] * fade_ + (was_right ? 1.0F : 0.0F);
  num_tried_[kind] = num_tried_[kind] * fade_ + 1;
}

std::optional<int> DraftTree::Child(int parent, Token token) const {
  for (int i = parent + 1; i < size_; ++i) {
    if (nodes_[i].parent == parent && nodes_[i].token == token) return i;
  }
  return std::nullopt;
}

std::optional<int> DraftTree::Grow(int parent, Token token, int kind,
                                   const Acceptance& acceptance) {
  if (const std::optional<int> child = Child(parent, token)) return child;
  float chance = parent == kRoot ? 1 : nodes_[parent].chance;
  for (const Node& node : nodes()) chance -= node.parent == parent ? node.chance : 0;
  chance *= acceptance.RateOf(kind);
  // The root's first child always gets in, or a kind that has failed could never recover.
  if (size_ == kCapacity || (size_ > 0 && chance < kMinChance)) return std::nullopt;
  nodes_[size_] = {token, parent, kind, chance};
  return size_++;
}

DraftTree DraftTree::Likeliest(int count) const {
  std::array<int, kCapacity> indices;
  const std::span<int> ranked = std::span(indices).first(size_);
  std::iota(ranked.begin(), ranked.end(), 0);
  std::ranges::sort(ranked, {}, [this](int i) { return std::pair(-nodes_[i].chance, i); });
  DraftTree result;
  CopyBranches(kRoot, kRoot, ranked.first(std::min(count, size_)), result);
  return result;
}

void DraftTree::CopyBranches(int parent, int new_parent, std::span<const int> ranked,
                             DraftTree& out) const {
  for (const int i : ranked) {
    if (nodes_[i].parent != parent) continue;
    const int copy = out.size_++;
    (out.nodes_[copy] = nodes_[i]).parent = new_parent;
    CopyBranches(i, copy, ranked, out);
  }
}

DraftTree DraftTree::AllowedBy(GrammarCursor& grammar) const {
  DraftTree result;
  CopyAllowed(kRoot, kRoot, grammar, result);
  return result;
}

void DraftTree::CopyAllowed(int parent, int new_parent, GrammarCursor& grammar,
                            DraftTree& out) const {
  for (int i = parent + 1; i < size_; ++i) {
    if (nodes_[i].parent != parent || !grammar.Try(nodes_[i].token)) continue;
    const int copy = out.size_++;
    (out.nodes_[copy] = nodes_[i]).parent = new_parent;
    CopyAllowed(i, copy, grammar, out);
    grammar.StepBack();
  }
}

void DraftTree::Judge(std::span<const Token> followed, Acceptance& acceptance) const {
  int parent = kRoot;
  for (const Token token : followed) {
    const std::optional<int> right = Child(parent, token);
    for (int i = parent + 1; i <= right.value_or(size_ - 1); ++i) {
      if (nodes_[i].parent == parent) acceptance.Record(nodes_[i].kind, i == right);
    }
    if (!right) return;
    parent = *right;
  }
}

}  // namespace kvrelay
