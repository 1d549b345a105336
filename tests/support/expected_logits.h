// Running a checkpoint of tests/data/models on the tokens that transformers ran it on.
#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

#include "common/base/token.h"
#include "common/model/model.h"
#include "kernels/backend.h"

namespace kvrelay::test {

constexpr float kLogitTolerance = 1e-3f;

// Ways to feed a model, none of which should change its logits.
struct Feeding {
  int chunk_size = 512;  // at most
  int page_size = 16;
  bool as_embeddings = false;  // those that the model gives for the tokens
  bool records = false;        // so that a device replays the steps of one token
  // After each row of logits, an edit moves all tokens on by this many positions. RoPE sees only
  // their distances.
  int move_by = 0;
  ModelSplit split = {};
};

class ExpectedLogits {
 public:
  explicit ExpectedLogits(std::filesystem::path folder, std::string_view stem = "expected");

  // The same logits, for a model that is not the folder itself.
  ExpectedLogits For(std::filesystem::path model) const;

  // Forgets all that follows the first `num_tokens`.
  void Truncate(int num_tokens);
  // Forgets the logits of the first `num_tokens`.
  void SkipLogits(int num_tokens);

  // Loads the checkpoint and feeds it at most `chunk_size` tokens at a time, with an f32 cache.
  // Returns the logits of the positions that transformers' are known for.
  std::vector<float> Compute(Backend& backend, int chunk_size = 512, int page_size = 16) const {
    return Feed(backend, {chunk_size, page_size});
  }
  std::vector<float> Feed(Backend& backend, const Feeding& feeding) const;

  const std::vector<Token>& tokens() const { return tokens_; }
  const std::vector<int32_t>& positions() const { return positions_; }
  // transformers' input embedding of the first token.
  const std::vector<float>& embedding() const { return embedding_; }

  // The largest difference from transformers' logits; infinite for a NaN.
  float ErrorOf(const std::vector<float>& logits) const;
  float ErrorOn(Backend& backend) const { return ErrorOf(Compute(backend)); }

 private:
  std::filesystem::path model_;
  std::vector<Token> tokens_;
  int num_run_tokens_ = 0;  // The length of transformers' run, which chose LongRoPE's factors.
  std::vector<int32_t> positions_;
  std::vector<float> logits_;
  std::vector<float> embedding_;
};

}  // namespace kvrelay::test
