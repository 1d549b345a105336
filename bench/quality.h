// How well models predict a text, by the method of llama.cpp's llama-perplexity so that the figures
// compare: the text is cut into windows, and the second half of each is scored.
#pragma once

#include <cstdint>
#include <ostream>
#include <span>
#include <vector>

#include "common/base/token.h"
#include "common/model/model.h"

namespace kvrelay {

inline constexpr int kWindowSize = 512;
inline constexpr int kNumUnscored = kWindowSize / 2 + 1;
inline constexpr int kNumScored = kWindowSize - kNumUnscored;

// Log probabilities [kNumScored, vocab_size], a row for each scored token of `window`. Overwrites
// the pages of `store`, which must hold a window, and in a hybrid also its first state.
std::vector<float> PredictWindow(Model& model, KvStore& store, std::span<const Token> window);

// Means over the windows added so far.
class QualityScore {
 public:
  // Both tables are PredictWindow's: one of the model to score, one of the unquantised model.
  void Add(std::span<const Token> window, std::span<const float> predicted,
           std::span<const float> reference);

  double perplexity() const;
  double kl_divergence() const { return divergence_ / num_tokens_; }  // in nats

 private:
  double surprise_ = 0;
  double divergence_ = 0;
  int num_tokens_ = 0;
};

// The file that `llama-perplexity --kl-divergence-base` reads: a header with the tokens of all the
// windows, then each window's PredictWindow.
void WriteReferenceHeader(std::ostream& out, int vocab_size, std::span<const Token> tokens);
void WriteReferenceWindow(std::ostream& out, std::span<const float> reference);

}  // namespace kvrelay
