#include "kernels/calibrated_int4.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <random>
#include <vector>

namespace kvrelay {
namespace {

// Weights and sample inputs, with the error of a quantised product worked out in float64.
class CalibrationProblem {
 public:
  static constexpr int kNumOutputs = 21, kNumSamples = 200;

  // Each input is `shared` times a signal that all have in common, plus noise of its own.
  CalibrationProblem(int num_inputs, float shared) : num_inputs_(num_inputs) {
    std::minstd_rand random(1);
    const auto next = [&] { return (static_cast<int>(random() % 2001) - 1000) / 1024.0F; };
    for (int i = 0; i < kNumOutputs * num_inputs; ++i) weights.push_back(next());
    for (int sample = 0; sample < kNumSamples; ++sample) {
      const float signal = shared * next();
      for (int i = 0; i < num_inputs; ++i) inputs.push_back(signal + next());
    }
  }

  std::vector<float> Moments() const {
    std::vector<float> moments(num_inputs_ * num_inputs_);
    for (int sample = 0; sample < kNumSamples; ++sample) {
      const float* x = &inputs[sample * num_inputs_];
      for (int i = 0; i < num_inputs_; ++i) {
        for (int j = 0; j <= i; ++j) moments[i * num_inputs_ + j] += x[i] * x[j];
      }
    }
    return moments;
  }

  std::vector<float> Calibrated(const std::vector<float>& moments) const {
    const RoundingPlan plan = PlanRounding(moments, num_inputs_);
    return Decode([&](std::span<const HostMatrix> parts, std::byte* out) {
      for (int panel : {1, 0}) QuantizeCalibratedPanel(parts, {&plan, 1}, panel, out);
    });
  }

  std::vector<float> Nearest() const {
    return Decode([](auto parts, std::byte* out) { Quantize(parts, WeightFormat::kInt4, out); });
  }

  double OutputError(const std::vector<float>& rounded) const {
    double total = 0;
    for (int sample = 0; sample < kNumSamples; ++sample) {
      for (int first = 0; first < std::ssize(weights); first += num_inputs_) {
        double error = 0;
        for (int i = 0; i < num_inputs_; ++i) {
          error +=
              double{rounded[first + i] - weights[first + i]} * inputs[sample * num_inputs_ + i];
        }
        total += error * error;
      }
    }
    return total;
  }

  std::vector<float> weights, inputs;

 private:
  template <class Quantizer>
  std::vector<float> Decode(const Quantizer& quantize) const {
    const HostMatrix parts[] = {{weights.data(), DType::kF32, kNumOutputs, num_inputs_}};
    QuantizedMatrix matrix = QuantizedShape(parts, WeightFormat::kInt4);
    std::vector<std::byte> bytes(matrix.size_bytes());
    quantize(std::span(parts), bytes.data());
    matrix.data = bytes.data();
    std::vector<float> values(weights.size());
    for (int row = 0; row < kNumOutputs; ++row)
      matrix.ReadRow(row, false, &values[row * num_inputs_]);
    return values;
  }

  const int num_inputs_;
};

TEST(CalibratedInt4Test, GroupsAreEvenRunsOfWholeBlocks) {
  const auto sizes = [](int num_inputs) {
    std::vector<int> result;
    int next = 0;
    for (const InputGroup& group : GroupInputs(num_inputs)) {
      EXPECT_EQ(group.first, next);
      next += result.emplace_back(group.count);
    }
    return result;
  };
  EXPECT_EQ(sizes(5), std::vector{5});
  EXPECT_EQ(sizes(1024), std::vector{1024});
  EXPECT_EQ(sizes(1025), (std::vector{512, 513}));
  EXPECT_EQ(sizes(14336), std::vector<int>(14, 1024));
}

TEST(CalibratedInt4Test, ErrorsCancelWhereInputsAreCorrelated) {
  for (const int num_inputs : {32, 77, 128}) {
    // Nine tenths of the inputs' energy is in one direction, where errors can cancel.
    const CalibrationProblem problem(num_inputs, /*shared=*/3);
    EXPECT_LT(problem.OutputError(problem.Calibrated(problem.Moments())),
              0.3 * problem.OutputError(problem.Nearest()))
        << num_inputs;
  }
}

TEST(CalibratedInt4Test, TheWeightsOfAStrongInputAreRoundedWithCare) {
  CalibrationProblem problem(64, /*shared=*/0);
  for (size_t i = 40; i < problem.inputs.size(); i += 64) problem.inputs[i] *= 100;
  EXPECT_LT(problem.OutputError(problem.Calibrated(problem.Moments())),
            0.1 * problem.OutputError(problem.Nearest()));
}

TEST(CalibratedInt4Test, WeightsThatAreOnLevelsAlreadyStayAsTheyAre) {
  CalibrationProblem problem(96, /*shared=*/3);
  for (int i = 0; i < std::ssize(problem.weights); ++i)
    problem.weights[i] = (i * 7 % 16 - 8) / 4.0F;
  EXPECT_EQ(problem.Calibrated(problem.Moments()), problem.weights);
}

TEST(CalibratedInt4Test, UselessMomentsGiveOrdinaryRounding) {
  const CalibrationProblem problem(77, /*shared=*/0);
  using Limits = std::numeric_limits<float>;
  for (const float moment : {0.0F, Limits::infinity(), Limits::quiet_NaN()}) {
    EXPECT_LT(problem.OutputError(problem.Calibrated(std::vector(77 * 77, moment))),
              1.05 * problem.OutputError(problem.Nearest()))
        << moment;
  }
}

TEST(CalibratedInt4Test, AnInputThatWasIdleInTheSampleKeepsItsWeights) {
  CalibrationProblem problem(64, /*shared=*/3);
  for (size_t i = 5; i < problem.inputs.size(); i += 64) problem.inputs[i] = 0;
  const std::vector<float> rounded = problem.Calibrated(problem.Moments());
  for (size_t i = 5; i < rounded.size(); i += 64) EXPECT_NEAR(rounded[i], problem.weights[i], 0.25);
}

}  // namespace
}  // namespace kvrelay
