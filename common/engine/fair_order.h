#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "common/engine/sequence.h"

namespace kvrelay {

// The sequences that one tenant has on one level of priority.
struct TenantQueue {
  // What BatchPlanner and PromptBudget note about the tenant while they plan one step.
  struct Step {
    // A sequence with more choices than this is not admitted. With -1, none is.
    int max_choices = Sequence::kNoLimit;
    bool is_head_blocked = false;  // The head could not get its pages.
    // A prompt was held back because the tenant's earlier ones use up the token budget.
    bool waits_for_prompt_tokens = false;
    int64_t num_fork_pages = 0;  // These are promised to the choices of its prompts.
    int prompt_priority = 0;     // The priority of its first prompt.
    int num_wanted_tokens = 0;   // Its prompts could run this many tokens.
    int num_passing_tokens = 0;  // Short prompts that were let past longer ones want this many.
    int num_granted_tokens = 0;
    int num_short_tokens = 0;  // Short prompts may still take this many of the granted tokens.
  };

  int level = 0;
  int64_t seniority = 0;  // Among tenants, the lower goes first.
  int num_sequences = 0;
  const Sequence* head = nullptr;  // The tenant's first sequence, as of the last Sort().
  int num_blocked_steps = 0;       // Steps without pages since the head last caught up.
  // These order the tenants by when each last ran a sequence, and last got prompt tokens.
  int64_t last_run = 0;
  int64_t last_prompt = 0;
  Step step;
};

// The order in which sequences get batch slots and pages. Not thread-safe.
//
// Levels go strictly one after another. Within a level the order is round-robin: every tenant's
// first sequence, then every tenant's second, and so on. A tenant's own sequences go by priority,
// and then round-robin over its calls, oldest first.
//
// The order changes only as sequences come and go, so the first always advances. The exception is
// a pool too small for every tenant's first sequence, in which the tenants take turns.
class FairOrder {
 public:
  using Queues = std::map<std::pair<int, Tenant>, TenantQueue>;

  // `num_slots` is the pool's size in tokens.
  FairOrder(int64_t num_slots, int prefill_chunk)
      : num_slots_(num_slots), prefill_chunk_(prefill_chunk) {}

  void Add(Sequence& sequence);
  // Does nothing if the sequence has been removed already.
  void Remove(Sequence& sequence);

  // Brings sequences() and each sequence's place up to date. Allocates nothing.
  void Sort();
  std::span<Sequence* const> sequences() const { return sequences_; }
  Queues& queues() { return queues_; }

  // Whether the queue's head has waited for pages for so long that nobody may pass it.
  static bool IsOverdue(const TenantQueue& queue);

  // Moves tenants up or down the order, in favour of the heads that were blocked in this step.
  void EndStep();

 private:
  void NumberWithinCalls();
  void NumberWithinTenants();
  bool IsWithinShare(const TenantQueue& queue) const;
  void Promote(TenantQueue& queue);
  void DemoteLargestBefore(const TenantQueue& blocked);

  const int64_t num_slots_;
  const int prefill_chunk_;
  std::vector<Sequence*> sequences_;
  bool is_sorted_ = true;
  Queues queues_;
  int64_t first_seniority_ = 0;
  int64_t last_seniority_ = 0;
  int64_t step_ = 1;
  int64_t turn_end_ = 0;  // A promoted tenant stays first until this step.
};

}  // namespace kvrelay
