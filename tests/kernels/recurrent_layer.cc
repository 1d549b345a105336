#include "tests/kernels/recurrent_layer.h"

#include "tests/kernels/backend_fixture.h"

namespace kvrelay {

RecurrentLayer::RecurrentLayer(Backend& backend, const RecurrentShape& shape)
    : shape(shape),
      states_(backend.CreateStateStore(shape, kNumLayers, kNumStates)),
      recurrence_(backend.CreateRecurrence(shape)) {
  conv = Values(shape.num_channels * (shape.num_conv_rows + 1), 1);
  // Slow decay keeps a mistake in the state until the end.
  log_rate = Values(shape.num_heads, 1);
  for (float& value : log_rate) value -= 2;
  decay_bias = Values(shape.num_heads, 1);
  const std::vector<float> nans(shape.num_floats(), kNan);
  for (StateId state = 0; state < kNumStates; ++state) SetState(state, nans);
}

std::vector<float> RecurrentLayer::Values(int count, float magnitude) {
  std::vector<float> values(count);
  for (float& value : values) value = (static_cast<float>(random_()) * 0x1p-31F - 1) * magnitude;
  return values;
}

std::vector<float> RecurrentLayer::Tokens(int count) { return Values(count * token_floats(), 3); }

std::vector<float> RecurrentLayer::Run(const std::vector<std::vector<TokenRun>>& sequences) {
  std::vector<float> tokens;
  std::vector<StateRun> runs;
  std::vector<int32_t> run_indptr = {0};
  int num_rows = 0;
  for (const std::vector<TokenRun>& sequence : sequences) {
    for (const TokenRun& run : sequence) {
      const int count = static_cast<int>(run.tokens.size()) / token_floats();
      runs.push_back({num_rows, count, run.from, run.to});
      tokens.insert(tokens.end(), run.tokens.begin(), run.tokens.end());
      num_rows += count;
    }
    run_indptr.push_back(static_cast<int>(runs.size()));
  }
  Grid inputs(num_rows, token_floats(), tokens), out(num_rows, out_floats());
  const int num_taps = shape.num_conv_rows + 1;
  const RecurrentWeights weights = {{conv.data(), shape.num_channels, num_taps, num_taps},
                                    VectorOf(log_rate),
                                    VectorOf(decay_bias)};
  const StateBatch batch = {run_indptr, runs};
  recurrence_->Plan(batch, *states_);
  recurrence_->Run(kLayer, weights, inputs.rows().Columns(0, shape.num_channels),
                   inputs.rows().Columns(shape.num_channels, 2 * shape.num_heads), out.rows());
  recurrence_->AwaitStored(kLayer);
  return out.Values();
}

std::vector<float> RecurrentLayer::State(StateId state, int layer) const {
  std::vector<float> values(shape.num_floats());
  states_->Gather({{&state, 1}, layer, 0, 1}, DType::kF32, values.data());
  return values;
}

void RecurrentLayer::SetState(StateId state, std::span<const float> values, int layer) {
  states_->Scatter({{&state, 1}, layer, 0, 1}, DType::kF32, values.data());
}

}  // namespace kvrelay
