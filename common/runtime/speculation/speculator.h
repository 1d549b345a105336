#pragma once

#include <memory>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "common/runtime/speculation/model_drafter.h"

namespace kvrelay {

// Decides which drafts a decode step verifies. It takes the likeliest of the whole batch, for as
// long as each one raises the expected tokens per second. Where look-up has little to offer, it
// asks the draft model. No draft that a sequence's grammar forbids is verified.
// Not thread-safe: it belongs to the engine thread.
class Speculator {
 public:
  // `drafter` may be null. With `ignores_costs`, every allowed draft is verified, whatever time
  // that takes.
  Speculator(std::unique_ptr<ModelDrafter> drafter, int max_batch, bool ignores_costs);

  // Returns a tree, often empty, for each request. The step has `num_rows` without drafts. The
  // result is valid until the next call.
  std::span<const DraftTree> Plan(std::span<const DraftRequest> requests, int num_rows);

  // The id must have been in a request, and not have been released since.
  DraftState& state(DraftId id) { return states_.at(id); }
  void Release(DraftId id) { states_.erase(id); }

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
  std::unordered_map<DraftId, DraftState> states_;  // They hold pages of the drafter's pool.

  std::vector<DraftTarget> for_model_;
  std::vector<DraftTree> trees_;
  std::vector<std::pair<float, int>> offers_;  // Each node's chance, and the index of its request.
  std::vector<int> counts_;                    // The nodes that each request gets.
};

}  // namespace kvrelay
