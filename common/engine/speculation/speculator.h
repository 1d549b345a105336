#pragma once

#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "common/engine/speculation/drafter.h"

namespace kvrelay {

// Of all sequences in one pass.
inline constexpr int kMaxStepDrafts = 64;

// Decides which drafts a decode step verifies: the likeliest of the whole batch, for as long as
// they raise the tokens that it can expect in a second.
// Not thread-safe: it belongs to the engine thread.
class Speculator {
 public:
  // With `ignores_costs` it verifies all that it may, whatever the clock says.
  Speculator(std::unique_ptr<Drafter> drafter, int max_batch, bool ignores_costs);

  // Returns a tree, often empty, for each request. The step has `num_rows` without them. The result
  // is valid until the next call.
  std::span<const DraftTree> Plan(std::span<const DraftRequest> requests, int num_rows);

  Drafter& drafter() { return *drafter_; }
  StepCosts& costs() { return costs_; }

 private:
  int CountWorthwhile(int num_rows) const;
  int WithTrial(int count, int num_rows);

  const std::unique_ptr<Drafter> drafter_;
  const bool ignores_costs_;
  StepCosts costs_;
  int num_steps_since_trial_ = 0;

  std::vector<DraftTree> trees_;
  std::vector<std::pair<float, int>> offers_;  // a node's chance, and its request
  std::vector<int> counts_;                    // [request]
};

}  // namespace kvrelay
