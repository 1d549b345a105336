#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/reference/noise_weights.h"
#include "kernels/stacked_matrix.h"
#include "tests/kernels/backend_fixture.h"

namespace kvrelay {
namespace {

class ExpertsTest : public BackendTest {
 protected:
  // The experts are those of the second layer. The first is dense.
  void Build(Routing routing, WeightFormat format = WeightFormat::kAsStored) {
    layer_ = {routing};
    in_.clear();
    out_.clear();
    const auto pack = [&](std::vector<float>& values, int num_rows, int num_cols) {
      values = Rounded(values, dtype_);
      const std::vector<std::byte> stored = Encode(values, dtype_);
      const HostMatrix parts[] = {{stored.data(), dtype_, num_rows, num_cols}};
      matrices_.push_back(format == WeightFormat::kAsStored ? backend_->PackMatrix(parts)
                                                            : QuantizeOn(*backend_, parts, format));
      return matrices_.back().get();
    };
    for (int expert = 0; expert < routing.num_experts; ++expert) {
      layer_.in.push_back(
          pack(in_.emplace_back(Noise(2 * size_ * hidden_, 0.4F)), 2 * size_, hidden_));
      layer_.out.push_back(pack(out_.emplace_back(Noise(hidden_ * size_, 0.4F)), hidden_, size_));
    }
  }

  std::vector<float> Mix(std::span<const float> x, std::span<const float> scores) {
    const int num_rows = std::ssize(x) / hidden_;
    Grid inputs(num_rows, hidden_, x), out(num_rows, hidden_);
    Grid score_rows(num_rows, layer_.routing.num_experts, scores);
    const std::unique_ptr<ExpertMixer> mixer = backend_->CreateExpertMixer({{}, layer_});
    mixer->Reserve(num_rows);
    mixer->Mix(1, inputs.rows(), score_rows.rows(), out.rows());
    return out.Values();
  }

  void AddExpert(int expert, double weight, const float* x, double* out) const {
    const auto dot = [&](int row) {
      return std::inner_product(x, x + hidden_, &in_[expert][row * hidden_], 0.0);
    };
    for (int i = 0; i < size_; ++i) {
      const double gate = dot(i), value = gate / (1 + std::exp(-gate)) * dot(size_ + i);
      for (int col = 0; col < hidden_; ++col) {
        out[col] += weight * value * out_[expert][col * size_ + i];
      }
    }
  }

  std::vector<double> Expected(std::span<const float> x, std::span<const float> scores) const {
    const auto [num_experts, num_active, renormalizes] = layer_.routing;
    std::vector<double> out(x.size());
    for (size_t row = 0; row < x.size() / hidden_; ++row) {
      const float* const own = &scores[row * num_experts];
      std::vector<int> order(num_experts);
      std::iota(order.begin(), order.end(), 0);
      std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return own[a] > own[b]; });
      double total = 0;
      for (int i = 0; i < (renormalizes ? num_active : num_experts); ++i) {
        total += std::exp(double{own[order[i]]});
      }
      for (int i = 0; i < num_active; ++i) {
        AddExpert(order[i], std::exp(double{own[order[i]]}) / total, &x[row * hidden_],
                  &out[row * hidden_]);
      }
    }
    return out;
  }

  int hidden_ = 37;
  int size_ = 9;
  DType dtype_ = DType::kF32;
  ExpertLayer layer_;
  std::vector<std::vector<float>> in_, out_;
  std::vector<std::unique_ptr<Matrix>> matrices_;
};

KVRELAY_FOR_EACH_BACKEND(ExpertsTest);

TEST_P(ExpertsTest, MatchDoublesForAnyRoutingAndTakeTheFirstOfEqualScores) {
  const std::pair<Routing, int> cases[] = {
      {{1, 1}, 2}, {{3, 2}, 19}, {{5, 2, /*renormalizes=*/false}, 3}, {{40, 32}, 1}};
  for (const auto& [routing, num_rows] : cases) {
    Build(routing);
    const std::vector<float> x = Noise(num_rows * hidden_);
    std::vector<float> scores = Noise(num_rows * routing.num_experts, 3);
    // Whole numbers make many ties, and the offset would overflow a softmax without care.
    for (float& score : scores) score = std::round(score) + 200;
    EXPECT_TRUE(Near(Mix(x, scores), Expected(x, scores), 1e-5)) << routing.num_experts;
  }
}

TEST_P(ExpertsTest, SixteenBitOnesMatchDoublesAlsoIfMostRowsChooseTheSame) {
  hidden_ = 136;
  size_ = 24;
  for (const auto& [dtype, num_rows] :
       {std::pair(DType::kF16, 40), {DType::kBF16, 8}, {DType::kBF16, 150}}) {
    dtype_ = dtype;
    Build({9, 2});
    const std::vector<float> x = Rounded(Noise(num_rows * hidden_, 0.3F), dtype);
    std::vector<float> scores = Noise(num_rows * 9);
    for (int row = 0; row < num_rows; ++row) scores[row * 9 + 4] += 1.5F;
    EXPECT_TRUE(Near(Mix(x, scores), Expected(x, scores), dtype == DType::kF16 ? 0.001 : 0.008));
  }
}

TEST_P(ExpertsTest, QuantisedOnesComeCloseToDoubles) {
  for (const auto& [format, tolerance] :
       {std::pair(WeightFormat::kInt8, 0.03), {WeightFormat::kInt4, 0.3}}) {
    Build({3, 2}, format);
    for (const int num_rows : {3, 9}) {
      const std::vector<float> x = Noise(num_rows * hidden_), scores = Noise(num_rows * 3);
      EXPECT_TRUE(Near(Mix(x, scores), Expected(x, scores), tolerance)) << NameOf(format);
    }
  }
}

TEST_P(ExpertsTest, EachMayHaveItsOwnEncodingsAndOrderOfInputs) {
  Build({3, 2});
  // Returns the matrix, and appends its weights to `values`.
  const auto pack = [&](const NoiseWeights& weights, std::vector<float>& values) {
    const QuantizedMatrix& view = weights.view();
    for (int row = 0; row < view.num_rows; ++row) {
      values.resize(values.size() + view.num_cols);
      view.ReadRow(row, /*add=*/false, &values[values.size() - view.num_cols]);
    }
    return backend_->PackQuantized(view);
  };
  in_[1].clear();
  std::vector<std::unique_ptr<Matrix>> parts;
  parts.push_back(pack({kExampleEncodings[2].encoding, size_, hidden_}, in_[1]));
  parts.push_back(pack({kPlainInt8, size_, hidden_, /*shuffles_inputs=*/true}, in_[1]));
  const StackedMatrix in(std::move(parts));
  out_[2].clear();
  const auto out = pack({kPlainInt4, hidden_, size_, /*shuffles_inputs=*/true}, out_[2]);
  layer_.in[1] = &in;
  layer_.out[2] = out.get();
  const std::vector<float> x = Noise(9 * hidden_, 0.3F), scores = Noise(9 * 3);
  EXPECT_TRUE(Near(Mix(x, scores), Expected(x, scores), 0.03));
}

TEST_P(ExpertsTest, ARowHasTheSameBitsInAnyBatchAndABadScoreSpoilsOnlyItsOwn) {
  Build({5, 3});
  const std::vector<float> x = Noise(11 * hidden_);
  std::vector<float> scores = Noise(11 * 5);
  scores[4] = kNan;
  scores[5] = -INFINITY;
  const std::vector<float> together = Mix(x, scores);
  for (int i = 0; i < 2 * hidden_; ++i) EXPECT_TRUE(std::isnan(together[i]));
  for (const int row : {2, 10}) {
    const std::vector<float> alone =
        Mix(std::span(x).subspan(row * hidden_, hidden_), std::span(scores).subspan(row * 5, 5));
    EXPECT_TRUE(SameBits(alone, std::span(together).subspan(row * hidden_, hidden_)));
  }
}

}  // namespace
}  // namespace kvrelay
