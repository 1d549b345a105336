#include "common/runtime/speculation/step_costs.h"

#include <algorithm>
#include <cmath>

namespace kvrelay {
namespace {

// Until there is evidence, a row is taken to cost this share of a one-row step, as on a CPU.
constexpr double kRowShare = 0.2;

constexpr double kLearningRate = 0.15;
// A step that was disturbed counts as if it were off by this factor.
constexpr double kMaxSurprise = 1.3;
constexpr double kMaxGrowth = 2;
// Estimates fade at this rate in each step. Otherwise, rows that once seemed too dear would never
// be tried again.
constexpr double kForgetting = 0.001;

double ExpectedGrowth(int num_rows) { return 1 + kRowShare / (1 + kRowShare * (num_rows - 2)); }

}  // namespace

StepCosts::StepCosts(int max_rows) : growths_(max_rows + 1) {
  for (int rows = 2; rows <= max_rows; ++rows) growths_[rows] = ExpectedGrowth(rows);
}

double StepCosts::Growth(int num_rows) const {
  return num_rows < std::ssize(growths_) ? growths_[num_rows] : kMaxGrowth;
}

double StepCosts::Ratio(int num_rows, int num_base_rows) const {
  double ratio = 1;
  for (int rows = num_base_rows + 1; rows <= num_rows; ++rows) ratio *= Growth(rows);
  return ratio;
}

void StepCosts::Compare(const Step& smaller, const Step& larger) {
  const double surprise =
      std::clamp(larger.seconds / smaller.seconds / Ratio(larger.num_rows, smaller.num_rows),
                 1 / kMaxSurprise, kMaxSurprise);
  const double factor = std::pow(surprise, kLearningRate / (larger.num_rows - smaller.num_rows));
  for (int rows = smaller.num_rows + 1; rows <= larger.num_rows; ++rows) {
    growths_[rows] = std::clamp(growths_[rows] * factor, 1.0, kMaxGrowth);
  }
}

void StepCosts::Observe(int num_sequences, int num_rows, double seconds) {
  if (seconds <= 0) return;
  const Step step{num_sequences, num_rows, seconds};
  const bool is_alike = last_.num_sequences == num_sequences;
  if (is_alike && last_.num_rows < num_rows) Compare(last_, step);
  if (is_alike && last_.num_rows > num_rows) Compare(step, last_);
  last_ = step;

  const double plain = seconds / Ratio(num_rows, num_sequences);
  plain_seconds_ = is_alike ? std::lerp(plain_seconds_, plain, 0.25) : plain;
  for (int rows = num_rows + 1; rows < std::ssize(growths_); ++rows) {
    growths_[rows] -= kForgetting * std::max(0.0, growths_[rows] - ExpectedGrowth(rows));
  }
}

}  // namespace kvrelay
