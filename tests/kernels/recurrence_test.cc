// The contract of Recurrence, and of the store that holds its states.

#include <algorithm>
#include <cmath>

#include "tests/kernels/backend_fixture.h"
#include "tests/kernels/recurrent_layer.h"

namespace kvrelay {
namespace {

constexpr RecurrentShape kOddShape = RecurrentShapeOf(2, 4, 11, 37);

// The rule of recurrence.h for a whole sequence, in doubles.
class DeltaRuleInDoubles {
 public:
  DeltaRuleInDoubles(const RecurrentLayer& layer, std::span<const float> tokens)
      : layer_(layer), shape_(layer.shape), tokens_(tokens), matrices_(shape_.matrix_floats()) {
    for (int t = 0; t < num_tokens(); ++t) {
      for (int head = 0; head < shape_.num_heads; ++head) Apply(t, head);
    }
  }

  const std::vector<double>& outputs() const { return outputs_; }

  std::vector<double> State() const {
    std::vector<double> state;
    for (int t = num_tokens() - shape_.num_conv_rows; t < num_tokens(); ++t) {
      for (int c = 0; c < shape_.num_channels; ++c) state.push_back(Input(t, c));
    }
    state.insert(state.end(), matrices_.begin(), matrices_.end());
    return state;
  }

 private:
  int num_tokens() const { return static_cast<int>(tokens_.size()) / layer_.token_floats(); }
  double Input(int t, int col) const {
    return t < 0 ? 0 : tokens_[t * layer_.token_floats() + col];
  }

  std::vector<double> Channels(int t, int first, int count, bool normalizes) const {
    const int num_taps = shape_.num_conv_rows + 1;
    std::vector<double> channels;
    double squares = 1e-6;
    for (int c = first; c < first + count; ++c) {
      double x = 0;
      for (int age = 0; age < num_taps; ++age) {
        x += layer_.conv[(c + 1) * num_taps - 1 - age] * Input(t - age, c);
      }
      channels.push_back(x / (1 + std::exp(-x)));
      squares += channels.back() * channels.back();
    }
    for (double& x : channels) x /= normalizes ? std::sqrt(squares) : 1;
    return channels;
  }

  void Apply(int t, int head) {
    const int rows = shape_.key_dim, cols = shape_.value_dim;
    const int all_keys = (shape_.num_channels - layer_.out_floats()) / 2;
    const int first = head * (all_keys / rows) / shape_.num_heads * rows;
    const std::vector<double> query = Channels(t, first, rows, true);
    const std::vector<double> key = Channels(t, all_keys + first, rows, true);
    std::vector<double> error = Channels(t, 2 * all_keys + head * cols, cols, false);
    const double b = Input(t, shape_.num_channels + head);
    const double a = Input(t, shape_.num_channels + shape_.num_heads + head);
    const double decay = std::pow(1 + std::exp(a + layer_.decay_bias[head]),
                                  -std::exp(double{layer_.log_rate[head]}));
    double* const matrix = &matrices_[head * rows * cols];
    for (int i = 0; i < rows * cols; ++i) {
      matrix[i] *= decay;
      error[i % cols] -= matrix[i] * key[i / cols];
    }
    std::vector<double> out(cols);
    for (int i = 0; i < rows * cols; ++i) {
      matrix[i] += key[i / cols] * error[i % cols] / (1 + std::exp(-b));
      out[i % cols] += matrix[i] * query[i / cols] / std::sqrt(rows);
    }
    outputs_.insert(outputs_.end(), out.begin(), out.end());
  }

  const RecurrentLayer& layer_;
  const RecurrentShape shape_;
  const std::span<const float> tokens_;
  std::vector<double> matrices_;
  std::vector<double> outputs_;
};

template <class T>
std::vector<T> Concatenated(std::vector<T> first, std::span<const T> second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

using RecurrenceTest = BackendTest;

TEST_P(RecurrenceTest, MatchesDoublesAtAwkwardShapes) {
  for (const RecurrentShape& shape :
       {RecurrentShapeOf(1, 1, 1, 1, 0), RecurrentShapeOf(1, 2, 128, 128), kOddShape,
        RecurrentShapeOf(3, 3, 16, 16, 1), RecurrentShapeOf(1, 19, 5, 3, 6),
        RecurrentShapeOf(1, 1, 131, 50, 2)}) {
    RecurrentLayer layer(*backend_, shape);
    const std::vector<float> tokens = layer.Tokens(20);
    const DeltaRuleInDoubles expected(layer, tokens);
    const std::vector<float> prompt = layer.Run({{{layer.Some(tokens, 0, 19), kNoState, 3}}});
    const std::vector<float> step = layer.Run({{{layer.Some(tokens, 19, 1), 3, 3}}});
    EXPECT_TRUE(Near(Concatenated<float>(prompt, step), expected.outputs(), 3e-6)) << shape.key_dim;
    EXPECT_TRUE(Near(layer.State(3), expected.State(), 3e-6)) << shape.key_dim;
  }
}

TEST_P(RecurrenceTest, GatesMayBeFarOutsideTheRangeOfFloatExp) {
  RecurrentLayer layer(*backend_, kOddShape);
  layer.log_rate = {-200, -3, 0, 4};
  std::vector<float> tokens = layer.Tokens(24);
  const float gates[] = {-300, -20, -4, 0, 9, 30, 300};
  for (int t = 0; t < 24; ++t) {
    for (int col = kOddShape.num_channels; col < layer.token_floats(); ++col) {
      tokens[t * layer.token_floats() + col] = gates[Below(std::size(gates))];
    }
  }
  EXPECT_TRUE(Near(layer.Run({{{tokens, kNoState, 0}}}),
                   DeltaRuleInDoubles(layer, tokens).outputs(), 3e-6));
}

// This holds on a GPU too.
TEST_P(RecurrenceTest, BitsDoNotDependOnRunsBatchOrThreads) {
  constexpr int kLength = 30;
  const std::unique_ptr<Backend> threaded = CreateBackend(3);
  for (const RecurrentShape& shape : {kOddShape, RecurrentShapeOf(1, 3, 64, 64)}) {
    RecurrentLayer whole(*backend_, shape);
    const std::vector<float> tokens = whole.Tokens(kLength), other = whole.Tokens(kLength);
    const std::vector<float> expected = whole.Run({{{tokens, kNoState, 0}}});
    for (const int max_count : {1, 4, 17}) {
      RecurrentLayer cut(*threaded, shape);
      std::vector<float> outputs;
      StateId state = kNoState;
      for (int done = 0; done < kLength;) {
        std::vector<TokenRun> runs;
        const int first = done;
        for (int left = 1 + Below(3); left > 0 && done < kLength; --left) {
          const int count = std::min(kLength - done, 1 + Below(max_count));
          runs.push_back({cut.Some(tokens, done, count), state, Below(2)});
          state = runs.back().to;
          done += count;
        }
        const std::vector<float> all =
            cut.Run({{{cut.Some(other, 0, 1 + Below(5)), kNoState, 7}}, runs});
        outputs.insert(outputs.end(), all.end() - (done - first) * cut.out_floats(), all.end());
      }
      EXPECT_TRUE(SameBits(outputs, expected)) << max_count;
      EXPECT_TRUE(SameBits(cut.State(state), whole.State(0))) << max_count;
    }
  }
}

TEST_P(RecurrenceTest, ARunWithoutRowsCopiesTheStateAsItIsAtThatPoint) {
  RecurrentLayer layer(*backend_, kOddShape);
  const std::vector<float> tokens = layer.Tokens(3);
  layer.Run({{{layer.Some(tokens, 0, 2), kNoState, 0}}});
  const std::vector<float> before = layer.State(0);
  layer.Run({{{{}, kNoState, 3}},
             {{{}, 0, 1}, {layer.Some(tokens, 2, 1), 0, 0}, {{}, 0, 2}, {{}, 2, 2}}});
  EXPECT_TRUE(SameBits(layer.State(1), before));
  EXPECT_TRUE(Near(layer.State(0), DeltaRuleInDoubles(layer, tokens).State(), 3e-6));
  EXPECT_TRUE(SameBits(layer.State(2), layer.State(0)));
  EXPECT_TRUE(SameBits(layer.State(3), std::vector<float>(before.size())));
}

TEST_P(RecurrenceTest, ForksStartFromOneStateAndLeaveItUnchanged) {
  RecurrentLayer layer(*backend_, kOddShape);
  const std::vector<float> prompt = layer.Tokens(5), left = layer.Tokens(1),
                           right = layer.Tokens(2);
  layer.Run({{{prompt, kNoState, 4}}});
  const std::vector<float> shared = layer.State(4);
  layer.Run({{{left, 4, 0}}, {{right, 4, 6}}});
  EXPECT_TRUE(SameBits(layer.State(4), shared));
  for (const auto& [state, own] : {std::pair{0, left}, {6, right}}) {
    const std::vector<float> tokens = Concatenated<float>(prompt, own);
    EXPECT_TRUE(Near(layer.State(state), DeltaRuleInDoubles(layer, tokens).State(), 3e-6));
  }
}

TEST_P(RecurrenceTest, EachDraftOfATreeGetsTheBitsOfItsOwnPath) {
  RecurrentLayer tree(*backend_, kOddShape), line(*backend_, kOddShape);
  const std::vector<float> prompt = tree.Tokens(4), drafts = tree.Tokens(7);
  tree.Run({{{prompt, kNoState, 0}}});
  // Draft i leaves state i, so the root works in place.
  const StateId parents[] = {0, 0, 1, 2, 0, 1, 4};
  std::vector<TokenRun> runs;
  for (StateId i = 0; i < 7; ++i) runs.push_back({tree.Some(drafts, i, 1), parents[i], i});
  const std::vector<float> outputs = tree.Run({runs});

  std::vector<std::vector<float>> paths;
  for (StateId i = 0; i < 7; ++i) {
    paths.push_back(Concatenated(i == 0 ? prompt : paths[parents[i]], runs[i].tokens));
    const std::vector<float> expected = line.Run({{{paths[i], kNoState, 0}}});
    const int size = tree.out_floats();
    EXPECT_TRUE(
        SameBits(std::span(outputs).subspan(i * size, size), std::span(expected).last(size)))
        << i;
    EXPECT_TRUE(SameBits(tree.State(i), line.State(0))) << i;
  }
}

TEST_P(RecurrenceTest, ARunLeavesOtherLayersAndStatesAlone) {
  RecurrentLayer layer(*backend_, kOddShape);
  const std::vector<float> values = Noise(static_cast<int>(kOddShape.num_floats()));
  const std::pair<StateId, int> others[] = {{1, 0}, {1, 2}, {0, 1}, {2, 1}};
  for (const auto& [state, other_layer] : others) layer.SetState(state, values, other_layer);
  layer.Run({{{layer.Tokens(2), kNoState, 1}}});
  for (const auto& [state, other_layer] : others) {
    EXPECT_TRUE(SameBits(layer.State(state, other_layer), values));
  }
}

// The last head's key, value, and two gates.
TEST_P(RecurrenceTest, ANanStaysInItsHeadForGood) {
  constexpr int kLength = 9, kBadToken = 2;
  RecurrentLayer layer(*backend_, kOddShape);
  const int end = kOddShape.num_channels;
  for (const int bad_col : {end - layer.out_floats() - 1, end - 1, end + 3, end + 7}) {
    std::vector<float> tokens = layer.Tokens(kLength);
    tokens[kBadToken * layer.token_floats() + bad_col] = kNan;
    // A token that forgets everything must not hide it.
    tokens[7 * layer.token_floats() - 1] = 1e6F;
    const std::vector<float> outputs = layer.Run({{{tokens, kNoState, 0}}});
    for (int t = 0; t < kLength; ++t) {
      EXPECT_EQ(std::isnan(outputs[(t + 1) * layer.out_floats() - 1]), t >= kBadToken) << bad_col;
      EXPECT_FALSE(std::isnan(outputs[t * layer.out_floats()])) << bad_col;
    }
  }
}

TEST_P(RecurrenceTest, AStoreCommitsCopiesAndDiscardsWholeStates) {
  // A layer's part is larger than any buffer through which a GPU's store moves it.
  constexpr RecurrentShape kShape = RecurrentShapeOf(1, 17, 127, 129);
  const std::unique_ptr<KvStore> store = backend_->CreateStateStore(kShape, 2, 64);
  EXPECT_EQ(store->geometry().StateBytes(), 2 * kShape.size_bytes());
  EXPECT_EQ(store->committed_bytes(), 0);
  const StateId states[] = {40, 3};
  const int size = static_cast<int>(kShape.num_floats());
  const std::vector<float> layers[] = {Noise(size), Noise(size)};
  for (const int layer : {0, 1}) {
    store->Scatter({states, layer, 0, 1}, DType::kF16, layers[layer].data());
  }
  store->CopyPage(40, 3);
  store->Discard(std::span(states).first(1));
  for (const int layer : {0, 1}) {
    std::vector<float> copy(size);
    store->Gather({states, layer, 1, 1}, DType::kInt8, copy.data());
    EXPECT_TRUE(SameBits(copy, layers[layer]));
  }
  EXPECT_GE(store->committed_bytes(), store->geometry().StateBytes());
  EXPECT_LT(store->committed_bytes(), 4 * store->geometry().StateBytes());
  store->Discard(states);
  EXPECT_EQ(store->committed_bytes(), 0);
}

KVRELAY_FOR_EACH_BACKEND(RecurrenceTest);

}  // namespace
}  // namespace kvrelay
