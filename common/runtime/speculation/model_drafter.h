#pragma once

#include "common/kv/kv_memory_manager.h"
#include "common/model/model.h"
#include "common/runtime/speculation/draft_state.h"
#include "common/runtime/speculation/step_costs.h"

namespace kvrelay {

// Drafts with a small model of the same vocabulary: a chain of its samples, each with the next
// likeliest tokens beside it. It samples with the request's own parameters and keys, so the more
// alike the two models are, the more often they agree, at any temperature.
//
// It runs only as deep as has been paying. While it does not pay at all, it spends a hundredth of
// the time on finding out whether that has changed.
// Not thread-safe: it belongs to the engine thread.
class ModelDrafter {
 public:
  // `model` and `store`, which is paged, must outlive it.
  ModelDrafter(Model& model, KvStore& store, int prefill_chunk, Duration idle_time);

  // Renews the `modelled` of each request's track. The step has `num_rows` without drafts. `costs`
  // is null if they are not to count.
  void Propose(std::span<const DraftRequest> requests, int num_rows, const StepCosts* costs);

  KvMemoryManager& pool() { return pool_; }

 private:
  // A track that is being drafted for.
  struct Chain {
    const DraftRequest* request;
    int tip = DraftTree::kRoot;
    int depth = 0;
    int num_pending = 0;  // the last of its state's tokens, which the next pass computes

    DraftState& state() const { return *request->track->drafts; }
    bool has_caught_up() const { return state().tokens.size() >= request->track->tokens.size(); }
  };

  // What a step yields and costs with some levels of drafts, with a plain one as the unit.
  struct Balance {
    int num_plain_rows;
    int num_rows;
    double num_tokens = 1;
    double time = 1;

    double rate() const { return num_tokens / time; }
  };

  void WarmUp();
  void Learn(const Sequence& track);
  bool Resume(const Sequence& track);
  void Enlist(const DraftRequest& request, double max_seconds);
  Balance Deeper(Balance before, const StepCosts& costs, int num_chains, double reach) const;
  double ExpectedSaving(const StepCosts& costs, int num_chains, int num_rows) const;
  void DraftAll(std::span<const DraftRequest> requests);
  void Probe(std::span<const DraftRequest> requests, const StepCosts& costs);
  void DraftWhileItPays(int num_rows, const StepCosts& costs);
  void RunPass();
  bool Extend(Chain& chain, const SampleResult& drawn);

  Model& model_;
  KvStore& store_;
  const int prefill_chunk_;
  KvMemoryManager pool_;
  const std::unique_ptr<Sampler> sampler_;

  Acceptance acceptance_;
  double agreement_;  // how often its first draft has lately been right
  double pass_seconds_ = 0;
  double token_seconds_ = 0;  // in a pass of many
  double probe_seconds_ = 0;  // that it may spend while it does not pay

  std::vector<Chain> chains_;
  int num_spare_rows_ = 0;  // for catching up, in this step
  Batch batch_;
  std::vector<SampleRequest> draws_;
  std::vector<SampleResult> drawn_;
};

}  // namespace kvrelay
