#pragma once

#include <memory>
#include <span>
#include <vector>

#include "common/kv/kv_manager.h"
#include "common/kv/kv_memory_manager.h"
#include "common/model/model.h"
#include "common/runtime/speculation/draft_state.h"
#include "common/runtime/speculation/step_costs.h"

namespace kvrelay {

// Drafts with a small model of the same vocabulary. A draft tree is a chain of that model's
// samples, each with the next likeliest tokens beside it. It samples with the request's own
// parameters and random keys, so two similar models often agree at any temperature. It
// also samples under the masks of the request's grammar.
//
// The chains are only as deep as has lately saved time. While drafting saves none, the drafter
// spends a hundredth of the time on finding out whether that has changed.
// Not thread-safe: it belongs to the engine thread.
class ModelDrafter {
 public:
  // `model` and `store` must outlive the drafter, and `store` must have the paged layout.
  ModelDrafter(Model& model, KvStore& store, int prefill_chunk, Duration idle_time);

  // Renews the `modelled` proposal of each target. The step has `num_rows` without drafts. If
  // `costs` is null, it drafts as deep as the requests allow.
  void Propose(std::span<const DraftTarget> targets, int num_rows, const StepCosts* costs);

  KvMemoryManager& memory() { return memory_; }

 private:
  // A sequence that is being drafted for in this step.
  struct Chain {
    const DraftRequest* request;
    DraftState* state;
    int tip = DraftTree::kRoot;
    int depth = 0;
    int num_pending = 0;  // The next pass computes this many of the last of `state->tokens`.

    bool has_caught_up() const { return state->tokens.size() >= request->tokens().size(); }
  };

  // The tokens and the time of a step with some levels of drafts. A plain step has 1 of each.
  struct Estimate {
    int num_plain_rows;
    int num_rows;
    double num_tokens = 1;
    double time = 1;

    double rate() const { return num_tokens / time; }
  };

  void WarmUp();
  void Learn(const DraftTarget& target);
  bool DropWrongGuesses(const DraftTarget& target);
  void StartChain(const DraftTarget& target, double max_seconds);
  Estimate Deeper(Estimate before, const StepCosts& costs, int num_chains, double reach) const;
  double ExpectedSaving(const StepCosts& costs, int num_chains, int num_rows) const;
  void Draft(std::span<const DraftTarget> targets, int num_rows, const StepCosts* costs);
  void DraftAll(std::span<const DraftTarget> targets);
  void Probe(std::span<const DraftTarget> targets, const StepCosts& costs);
  void DraftWhileItPays(int num_rows, const StepCosts& costs);
  void RunPass();
  bool Extend(Chain& chain, const SamplingPoint& point, const SampleResult& sampled);

  Model& model_;
  KvStore& store_;
  const int prefill_chunk_;
  KvManager kv_;  // Its tables share only whole pages, so it never queues a copy.
  KvMemoryManager memory_;
  const std::unique_ptr<Sampler> sampler_;

  Acceptance acceptance_;
  double agreement_;          // How often the first draft of a chain has lately been right.
  double pass_seconds_ = 0;   // The time of a pass over one token.
  double token_seconds_ = 0;  // The time for each token in a pass over many.
  double probe_seconds_ = 0;  // The time that Probe() has saved up.

  std::vector<Chain> chains_;
  int num_spare_rows_ = 0;  // The rows that this step may still spend on catching up.
  Batch batch_;
  std::vector<SampleRequest> samples_;
  std::vector<SampleResult> results_;
};

}  // namespace kvrelay
