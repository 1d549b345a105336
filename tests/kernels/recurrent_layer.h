// A recurrent layer with seeded weights and states, for the tests of Recurrence.
#pragma once

#include <memory>
#include <random>
#include <span>
#include <vector>

#include "kernels/backend.h"

namespace kvrelay {

constexpr RecurrentShape RecurrentShapeOf(int num_key_heads, int num_heads, int key_dim,
                                          int value_dim, int num_conv_rows = 3) {
  return {num_heads, key_dim, value_dim, num_conv_rows,
          2 * num_key_heads * key_dim + num_heads * value_dim};
}

// Consecutive tokens that take a state to another. Each is its channels followed by its gates.
struct TokenRun {
  std::span<const float> tokens;
  StateId from;
  StateId to;
};

// The second of a store's three layers. All its states start as NaN. Two of these with the same
// shape have the same weights.
class RecurrentLayer {
 public:
  static constexpr int kLayer = 1, kNumLayers = 3, kNumStates = 8;

  RecurrentLayer(Backend& backend, const RecurrentShape& shape);

  int token_floats() const { return shape.num_channels + 2 * shape.num_heads; }
  int out_floats() const { return shape.num_heads * shape.value_dim; }

  // Seeded noise.
  std::vector<float> Tokens(int count);
  std::span<const float> Some(const std::vector<float>& tokens, int first, int count) const {
    return std::span(tokens).subspan(first * token_floats(), count * token_floats());
  }

  // One pass, with a list of runs for each sequence. Returns the outputs in the same order.
  std::vector<float> Run(const std::vector<std::vector<TokenRun>>& sequences);

  std::vector<float> State(StateId state, int layer = kLayer) const;
  void SetState(StateId state, std::span<const float> values, int layer = kLayer);

  const RecurrentShape shape;
  std::vector<float> conv, log_rate, decay_bias;

 private:
  std::vector<float> Values(int count, float magnitude);

  std::mt19937 random_{1};
  const std::unique_ptr<KvStore> states_;
  const std::unique_ptr<Recurrence> recurrence_;
};

}  // namespace kvrelay
