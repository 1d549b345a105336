#pragma once

#include <array>
#include <optional>
#include <span>

#include "common/base/token.h"
#include "kernels/views.h"

namespace kvrelay {

// Of one sequence in one pass.
inline constexpr int kMaxDraftTokens = kMaxTreeRows - 1;

// How often drafts of each kind have lately been right, given that all before them were.
class Acceptance {
 public:
  static constexpr int kNumKinds = 8;
  using Rates = std::array<float, kNumKinds>;

  // `expected` holds until there is evidence, which fades over about `memory` drafts of a kind.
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
  static constexpr int kRoot = -1;  // the sequence's last token
  static constexpr int kCapacity = 2 * kMaxTreeRows;

  struct Node {
    Token token;
    int parent;
    int kind;      // of evidence, as its drafter counts them
    float chance;  // that it and its ancestors are all right
  };

  std::span<const Node> nodes() const { return std::span(nodes_).first(size_); }
  int size() const { return size_; }
  void Clear() { size_ = 0; }

  std::optional<int> Child(int parent, Token token) const;

  // The child with `token`, which is added if it is new, there is room, and it is likely enough
  // ever to be worth a row.
  std::optional<int> Grow(int parent, Token token, int kind, const Acceptance& acceptance);

  // Its `count` likeliest nodes, depth first and likeliest first. So the best path lies in
  // consecutive rows, whose KV needs no moving.
  DraftTree Likeliest(int count) const;

  // Records what the tokens that did follow say about each node that they reach.
  void Judge(std::span<const Token> followed, Acceptance& acceptance) const;

 private:
  void CopyBranches(int parent, int new_parent, std::span<const int> ranked, DraftTree& out) const;

  std::array<Node, kCapacity> nodes_{};
  int size_ = 0;
};

}  // namespace kvrelay
