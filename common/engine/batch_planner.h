#pragma once

#include <absl/functional/function_ref.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "common/engine/fair_order.h"
#include "common/engine/limits.h"
#include "common/engine/prompt_budget.h"
#include "common/engine/prompt_pacer.h"
#include "common/engine/sequence.h"
#include "common/kv/kv_manager.h"

namespace kvrelay {

// Called when the device refuses memory for a page. It must run the KvManager's queued ops, and
// then release all the memory that it can.
using ReleaseMemoryFn = std::function<void()>;

// The sequences of one step.
struct BatchPlan {
  std::vector<Sequence*> admitted;  // These were waiting, and now have pages.
  std::vector<Work> work;
  // Set if nothing can run until this export gives up. Exports cannot be preempted, and those that
  // share window pages may each wait for the other to release them.
  Sequence* deadlocked_export = nullptr;
};

// The scheduler's policy: which sequences get pages and compute in each step. It takes them in
// FairOrder. When pages run out, idle sessions give theirs up, and then the last sequences in the
// order are preempted, so the first one always advances. Not thread-safe.
class BatchPlanner {
 public:
  BatchPlanner(KvManager& kv, const EngineLimits& limits, StepBudget budget,
               ReleaseMemoryFn release_memory);

  // The sequence must fit the empty pool, and must stay at its address until it is removed.
  void Add(Sequence& sequence) { order_.Add(sequence); }
  // Also releases its pages. Does nothing if the sequence has been removed already.
  void Remove(Sequence& sequence);
  // Releases the sequence's pages, so that it waits to be admitted again.
  void DropPages(Sequence& sequence);

  // Replaces the contents of `plan`, and reserves pages for all of its work.
  void Plan(BatchPlan& plan);
  // Takes the time of the pass that ran `plan`, before its sequences have advanced.
  void Observe(const BatchPlan& plan, Duration elapsed);

  // Before a plan: takes pages from sessions and later sequences until `attempt()` succeeds.
  // Returns false if it still fails when none of those has any left.
  bool MakeRoom(const Sequence& sequence, absl::FunctionRef<Grant()> attempt);

  // Replaces the contents of `ids` by the draft ids of sequences that have lost their pages.
  void TakeReleasedDrafts(std::vector<DraftId>& ids);

  // These are in order, unless some have come or gone since the last plan.
  std::span<Sequence* const> sequences() const { return order_.sequences(); }
  int64_t num_preemptions() const { return num_preemptions_; }
  const PromptPacer& pacer() const { return pacer_; }

 private:
  // The running totals while one step is planned.
  struct Tally {
    // How many more sequences may join the batch, and how many more may start to import. Both can
    // fall below zero, because the first sequence of each tenant may exceed the limit.
    int num_batch_slots;
    int num_import_slots;
    int last_batched_level = 0;  // The level of the latest sequence that got a batch slot.
    // The pages of the sequences so far. A shared page counts once for each of them.
    int64_t num_held_pages = 0;
    // One page for each of those sequences that will grow.
    int64_t num_growth_pages = 0;
    // Once a sequence waits for pages that later ones could take, only other tenants' heads
    // (first sequences) on its level may pass it, and only until FairOrder::IsOverdue().
    std::optional<int> blocked_level;
    bool lets_heads_pass = true;
  };

  int64_t SparePagesFor(const Sequence& sequence) const;
  bool Admit(size_t index, Tally& tally);
  std::optional<int> AimTransfer(const Sequence& sequence, bool loads, PageTable& table) const;
  int64_t PagesToAdmit(size_t index, const PageTable& table, const Tally& tally) const;
  bool CanFree(size_t index, int64_t num_pages);
  static void Block(const Sequence& sequence, bool holds_up_others, Tally& tally);
  void AddToBatch(Sequence& sequence, Tally& tally, std::vector<Work>& work) const;
  void TrimToBatch(std::vector<Work>& work);
  int MaxPromptTokens(std::span<const Work> work) const;
  bool Grow(size_t index);
  bool AllocateOrPreempt(size_t index, absl::FunctionRef<Grant()> attempt);
  bool FreeSomePages(size_t index, bool is_newcomer);

  KvManager& kv_;
  const EngineLimits limits_;
  const StepBudget budget_;
  const ReleaseMemoryFn release_memory_;
  FairOrder order_;
  PromptBudget prompt_budget_;
  PromptPacer pacer_;
  std::vector<DraftId> released_drafts_;
  std::vector<const PageTable*> victims_;
  int64_t num_preemptions_ = 0;
  int64_t num_runs_ = 0;  // Counts the sequences run so far, to set TenantQueue::last_run.
};

}  // namespace kvrelay
