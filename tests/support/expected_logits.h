// Running a checkpoint of tests/data/models on the tokens that transformers ran it on.
#pragma once

#include <filesystem>
#include <vector>

#include "common/base/token.h"
#include "kernels/backend.h"

namespace kvrelay::test {

constexpr float kLogitTolerance = 1e-3f;

class ExpectedLogits {
 public:
  explicit ExpectedLogits(std::filesystem::path folder);

  // Loads the checkpoint and feeds it at most `chunk_size` tokens at a time, with an f32 cache.
  // Returns the logits of the positions that transformers' are known for.
  std::vector<float> Compute(Backend& backend, int chunk_size = 512, int page_size = 16) const;

  const std::vector<Token>& tokens() const { return tokens_; }
  const std::vector<int32_t>& positions() const { return positions_; }

  // The largest difference from transformers' logits; infinite for a NaN.
  float ErrorOf(const std::vector<float>& logits) const;
  float ErrorOn(Backend& backend) const { return ErrorOf(Compute(backend)); }

 private:
  std::filesystem::path folder_;
  std::vector<Token> tokens_;
  std::vector<int32_t> positions_;
  std::vector<float> logits_;
};

}  // namespace kvrelay::test
