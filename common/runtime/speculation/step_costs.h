#pragma once

#include <vector>

namespace kvrelay {

// What each further row adds to the time of a decode step, on this device with this model. It is
// learnt from pairs of consecutive steps, between which little else changes.
class StepCosts {
 public:
  explicit StepCosts(int max_rows);

  // The time of a step of `num_rows`, divided by that of a step with one row fewer.
  double Growth(int num_rows) const;
  // The time of a step of `num_rows`, divided by that of a step of `num_base_rows`.
  double Ratio(int num_rows, int num_base_rows) const;
  // The time that the recent steps would have taken without drafts, or 0 before the first step.
  double plain_seconds() const { return plain_seconds_; }

  void Observe(int num_sequences, int num_rows, double seconds);
  // Says that the next step cannot be compared with the last.
  void Interrupt() { last_ = {}; }

 private:
  struct Step {
    int num_sequences = 0;
    int num_rows = 0;
    double seconds = 0;
  };

  void Compare(const Step& smaller, const Step& larger);

  std::vector<double> growths_;  // [max_rows + 1]
  Step last_;
  double plain_seconds_ = 0;
};

}  // namespace kvrelay
