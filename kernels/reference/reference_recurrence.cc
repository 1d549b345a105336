#include "kernels/reference/reference_recurrence.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "kernels/host_state_store.h"

namespace kvrelay {
namespace {

class ReferenceRecurrence final : public Recurrence {
 public:
  explicit ReferenceRecurrence(const RecurrentShape& shape)
      : shape_(shape), key_size_((shape.num_channels - shape.num_heads * shape.value_dim) / 2) {}

  void Plan(const StateBatch& batch, KvStore& states) override {
    runs_ = batch.runs;
    states_ = &static_cast<HostStateStore&>(states);
  }

  void Run(int layer, const RecurrentWeights& weights, Rows channels, Rows gates,
           Rows out) override {
    for (const StateRun& run : runs_) {
      std::vector<float> state(shape_.num_floats());
      if (run.from != kNoState) {
        std::copy_n(states_->State(run.from, layer), state.size(), state.begin());
      }
      for (int row = run.first_row; row < run.first_row + run.num_rows; ++row) {
        const std::vector<double> mixed = Convolve(weights.conv, channels.row(row), state.data());
        for (int head = 0; head < shape_.num_heads; ++head) {
          UpdateHead(head, weights, mixed, gates.row(row), &state[shape_.conv_floats()],
                     out.row(row));
        }
      }
      std::ranges::copy(state, states_->State(run.to, layer));
    }
  }

 private:
  // Also moves `input` into `past`.
  std::vector<double> Convolve(Rows weights, const float* input, float* past) const {
    const int num_channels = shape_.num_channels;
    std::vector<float> inputs(past, past + shape_.conv_floats());
    inputs.insert(inputs.end(), input, input + num_channels);
    std::copy(inputs.begin() + num_channels, inputs.end(), past);
    std::vector<double> mixed(num_channels);
    for (int c = 0; c < num_channels; ++c) {
      double sum = 0;
      for (int tap = 0; tap < weights.num_cols; ++tap) {
        sum += double{weights.row(c)[tap]} * inputs[tap * num_channels + c];
      }
      mixed[c] = sum / (1 + std::exp(-sum));
    }
    return mixed;
  }

  std::vector<double> UnitVector(const double* x) const {
    std::vector<double> unit(x, x + shape_.key_dim);
    const double length = std::sqrt(std::inner_product(unit.begin(), unit.end(), x, 1e-6));
    for (double& element : unit) element /= length;
    return unit;
  }

  void UpdateHead(int head, const RecurrentWeights& weights, const std::vector<double>& mixed,
                  const float* gates, float* matrices, float* out) const {
    const int key_dim = shape_.key_dim, value_dim = shape_.value_dim;
    const int key_head = head / (shape_.num_heads / (key_size_ / key_dim));
    const std::vector<double> query = UnitVector(mixed.data() + key_head * key_dim);
    const std::vector<double> key = UnitVector(mixed.data() + key_size_ + key_head * key_dim);
    const double* const value = mixed.data() + 2 * key_size_ + head * value_dim;

    const double strength = 1 / (1 + std::exp(-double{gates[head]}));
    const double a = double{gates[shape_.num_heads + head]} + weights.decay_bias.row(0)[head];
    const double softplus = std::max(a, 0.0) + std::log1p(std::exp(-std::abs(a)));
    const double decay = std::exp(-std::exp(double{weights.log_rate.row(0)[head]}) * softplus);
    for (int v = 0; v < value_dim; ++v) {
      float* const column = matrices + head * key_dim * value_dim + v;
      double recalled = 0, sum = 0;
      for (int k = 0; k < key_dim; ++k) recalled += decay * column[k * value_dim] * key[k];
      for (int k = 0; k < key_dim; ++k) {
        float& element = column[k * value_dim];
        element = static_cast<float>(decay * element + key[k] * strength * (value[v] - recalled));
        sum += element * query[k];
      }
      out[head * value_dim + v] = static_cast<float>(sum / std::sqrt(key_dim));
    }
  }

  const RecurrentShape shape_;
  const int key_size_;  // Of all the key heads together.
  std::span<const StateRun> runs_;
  HostStateStore* states_ = nullptr;
};

}  // namespace

std::unique_ptr<Recurrence> CreateReferenceRecurrence(const RecurrentShape& shape) {
  return std::make_unique<ReferenceRecurrence>(shape);
}

}  // namespace kvrelay
