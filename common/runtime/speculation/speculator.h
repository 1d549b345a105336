#pragma once

#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "common/runtime/speculation/model_drafter.h"

namespace kvrelay {

// Of all sequences in one pass.
inline constexpr int kMaxStepDrafts = 64;

// Decides which drafts a decode step verifies: the likeliest of the whole batch, for as long as
// they raise the tokens that it can expect in a second. Where look-up has little to offer, it
// asks the draft model.
// Not thread-safe: it belongs to the engine thread.
class Speculator {
 public:
  // `drafter` may be null. With `ignores_costs` it verifies all that it may, whatever the clock
  // says.
  Speculator(std::unique_ptr<ModelDrafter> drafter, int max_batch, bool ignores_costs);

  // Returns a tree, often empty, for each request. The step has `num_rows` without them. The result
  // is valid until the next call.
  std::span<const DraftTree> Plan(std::span<const DraftRequest> requests, int num_rows);

  ModelDrafter* drafter() { return drafter_.get(); }
  StepCosts& costs() { return costs_; }

 private:
  void Propose(std::span<const DraftRequest> requests, int num_rows);
  int CountWorthwhile(int num_rows) const;
  int WithTrial(int count, int num_rows);

  const std::unique_ptr<ModelDrafter> drafter_;
  const bool ignores_costs_;
  StepCosts costs_;
  int num_steps_since_trial_ = 0;

  std::vector<DraftRequest> for_model_;
  std::vector<DraftTree> trees_;
  std::vector<std::pair<float, int>> offers_;  // a node's chance, and its request
  std::vector<int> counts_;                    // [request]
};

}  // namespace kvrelay
