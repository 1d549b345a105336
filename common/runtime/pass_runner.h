#pragma once

#include <absl/status/status.h>

#include <array>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "common/engine/job.h"
#include "common/model/model.h"
#include "common/runtime/speculation/speculator.h"
#include "kernels/kv_rewrite.h"

namespace kvrelay {

// Turns a step's work into one forward pass, samples from it, and tells the jobs.
//
// A decode step also takes a tree of drafts after each track's last token. A draft is accepted if
// it is the token that was drawn, and the next is then drawn from its logits. So every token is
// drawn just as it would be without drafts. Not thread-safe: it belongs to the engine thread.
class PassRunner {
 public:
  static constexpr int kWarmUpTokens = 16;

  // All that it is given must outlive it. `speculator` may be null.
  PassRunner(Model& model, KvStore& store, JobHost& host,
             std::function<Job&(const Sequence&)> job_of, Speculator* speculator, int max_drafts);

  // As Engine's.
  absl::Status WarmUp(KvCache& cache);

  void Run(std::span<const StepPlan::Work> work);

  // In the recent passes over prompts.
  double seconds_per_token() const { return seconds_per_token_; }

 private:
  // The way of one track down its tree.
  struct Walk {
    Sequence* track;
    const DraftTree* tree;
    // The track may end on the way, but the pages that it has published are yet to be put right.
    std::shared_ptr<PageTable> kv;
    int root_slot;
    int root_row = 0;  // of the logits
    int node = DraftTree::kRoot;
    bool has_stopped = false;
    int depth = 0;
    std::array<int, kMaxDraftTokens> path{};
  };

  void PlanDrafts(std::span<const StepPlan::Work> work);
  void AddToBatch(const Sequence& track, int num_tokens, std::span<const DraftTree::Node> drafts);
  void DrawFirstTokens(std::span<const StepPlan::Work> work, Rows logits);
  void Verify(Rows logits);
  bool StepDown(Walk& walk);
  void KeepPath(const Walk& walk);
  void Conclude(const StepPlan::Work& work, size_t first_draw, size_t end_draw);
  absl::Status CheckDrawn(size_t index) const;
  void NotePrompt(Duration elapsed);

  Model& model_;
  KvStore& store_;
  JobHost& host_;
  const std::function<Job&(const Sequence&)> job_of_;
  Speculator* const speculator_;
  const int max_drafts_;
  const std::unique_ptr<Sampler> sampler_;
  double seconds_per_token_ = 0;

  Batch batch_;
  std::vector<Token> tokens_;
  std::vector<int> first_rows_;  // [work] of the logits
  std::vector<SampleRequest> draws_;
  std::vector<SampleResult> drawn_;
  std::vector<DraftRequest> requests_;
  std::vector<Walk> walks_;  // in the order of the work
  std::vector<SlotMove> moves_;
};

}  // namespace kvrelay
