#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "common/base/token.h"
#include "kernels/sampler.h"

namespace kvrelay {

// Counts a choice's tokens as they come. The cost of the penalties is then bounded by the size of
// the vocabulary, however long the choice runs.
class TokenCounter {
 public:
  // Counts the tokens that were appended since the last call. Those from index `first_output` on
  // count as output.
  void CatchUp(std::span<const Token> tokens, int first_output) {
    for (; num_counted_ < std::ssize(tokens); ++num_counted_) {
      const Token token = tokens[num_counted_];
      if (token == kNoToken) continue;
      const auto [index, is_new] = indices_.try_emplace(token, counts_.size());
      if (is_new) counts_.push_back({token, 0});
      if (num_counted_ >= first_output) ++counts_[index->second].num_in_output;
    }
  }

  std::span<const TokenCount> counts() const { return counts_; }
  int num_counted() const { return num_counted_; }

 private:
  std::vector<TokenCount> counts_;
  std::unordered_map<Token, size_t> indices_;  // Each token's index in `counts_`.
  int num_counted_ = 0;
};

}  // namespace kvrelay
