#pragma once

#include <array>
#include <optional>
#include <span>

#include "common/base/token.h"
#include "kernels/views.h"

namespace kvrelay {

class GrammarCursor;

// The most drafts in one pass, for one sequence and for all of them together.
inline constexpr int kMaxDraftTokens = kMaxTreeRows - 1;
inline constexpr int kMaxStepDrafts = 64;

// How often drafts of each kind have lately been right, given that their ancestors were. Each
// drafter defines its own kinds, by how strong the evidence for a draft is.
class Acceptance {
 public:
  static constexpr int kNumKinds = 9;
  using Rates = std::array<float, kNumKinds>;

  // The rates start at `expected`, and then follow about the last `memory` drafts of each kind.
  Acceptance(const Rates& expected, int memory);

  float RateOf(int kind) const;
  void Record(int kind, bool was_right);

 private:
  Rates expected_;
  float fade_;
  Rates num_right_{};
  Rates num_tried_{};
};

// Guesses at how a sequence goes on. A node comes after its parent and its likelier siblings.
class DraftTree {
 public:
  static constexpr int kRoot = -1;  // Stands for the sequence's last token.
  static constexpr int kCapacity = 2 * kMaxTreeRows;

  struct Node {
    Token token;
    int parent;
    int kind;      // See Acceptance.
    float chance;  // The chance that this node and all its ancestors are right.
  };

  std::span<const Node> nodes() const { return std::span(nodes_).first(size_); }
  int size() const { return size_; }
  void Clear() { size_ = 0; }

  std::optional<int> Child(int parent, Token token) const;

  // Returns the child with `token`. A new child is added only if the tree has room, and if it is
  // likely enough ever to be worth a row.
  std::optional<int> Grow(int parent, Token token, int kind, const Acceptance& acceptance);

  // Returns the `count` likeliest nodes, in depth-first order with the likeliest child first. The
  // best path then lies in consecutive rows, so its KV needs no moving if it is accepted.
  DraftTree Likeliest(int count) const;

  // Returns, in depth-first order, the nodes whose whole path the grammar allows.
  DraftTree AllowedBy(GrammarCursor& grammar) const;

  // Records, for each node whose parent was right, whether the tokens that `followed` match it.
  void Judge(std::span<const Token> followed, Acceptance& acceptance) const;

 private:
  void CopyBranches(int parent, int new_parent, std::span<const int> ranked, DraftTree& out) const;
  void CopyAllowed(int parent, int new_parent, GrammarCursor& grammar, DraftTree& out) const;

  std::array<Node, kCapacity> nodes_{};
  int size_ = 0;
};

}  // namespace kvrelay
