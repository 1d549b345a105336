// The feed-forward step of a mixture of experts, in which each row goes through a few of many MLPs.
#pragma once

#include <memory>
#include <vector>

#include "kernels/ops.h"

namespace kvrelay {

class Backend;

// How a row's scores, one for each expert, choose experts and weigh them. The highest scores are
// chosen, and of equal ones the first. The weights are the softmax of the scores.
struct Routing {
  static constexpr int kMaxExperts = 1024;
  static constexpr int kMaxActive = 32;

  int num_experts = 0;
  int num_active = 0;        // The experts that each row goes through.
  bool renormalizes = true;  // Whether the softmax is over the chosen scores, or over all.
};

// The experts of one layer, which all have the same shapes. A layer without any has empty lists.
struct ExpertLayer {
  Routing routing;
  Activation activation = Activation::kSilu;
  std::vector<const Matrix*> in;   // [2 * size, hidden_size]: the gate, and then the rest
  std::vector<const Matrix*> out;  // [hidden_size, size]
  bool is_interleaved =
      false;  // Whether the outputs of `in` alternate between those two parts instead.
  // Absent, or with a row for each expert.
  Rows in_bias = {};
  Rows out_bias = {};
  Rows scales = {};  // Absent, or [1, num_experts]: a factor for each expert's weight.

  int size() const { return out.empty() ? 0 : out.front()->num_cols(); }
  int hidden_size() const { return out.empty() ? 0 : out.front()->num_rows(); }
};

// Runs the experts of some layers, and owns the scratch memory that they share. It groups the rows
// by expert, so an expert's weights are read once in a pass, and only if a row has chosen it.
// Not thread-safe.
class ExpertMixer {
 public:
  virtual ~ExpertMixer() = default;

  // Allocates the scratch memory for passes of up to `num_rows`. No later pass may be larger.
  virtual void Reserve(int num_rows) = 0;

  // Writes to each row of `out` the weighted sum of its experts' results for that row of `x`. The
  // order of the sum depends on that row alone. `scores` is [num_rows, num_experts], and one that
  // is not finite makes its row NaN. `out` must not overlap `x`. Those two may be of any float
  // type if the back end takes_16_bit_activations().
  virtual void Mix(int layer, Rows x, Rows scores, Rows out) = 0;
};

// A mixer for a back end that computes in host memory. It routes the rows itself, and gives
// `backend` the products.
std::unique_ptr<ExpertMixer> CreateHostExpertMixer(Backend& backend,
                                                   std::vector<ExpertLayer> layers);

}  // namespace kvrelay
