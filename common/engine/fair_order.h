#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "common/engine/sequence.h"

namespace kvrelay {

// The tracks that one tenant has on one level of priority.
struct TenantQueue {
  // What the scheduler notes while it plans one step.
  struct Step {
    int max_choices = Sequence::kNoLimit;  // of a track that may be admitted; -1 if none may
    bool is_head_blocked = false;          // for want of pages
    bool waits_for_prompt_tokens = false;
    int64_t num_fork_pages = 0;  // promised to its prompts, for their choices
    int prompt_priority = 0;     // that of its first prompt
    int num_wanted_tokens = 0;   // by its prompts
    int num_passing_tokens = 0;  // of those, by short prompts that were let past longer ones
    int num_granted_tokens = 0;
    int num_short_tokens = 0;  // of the granted ones, those that short prompts may still take
  };

  int level = 0;
  int64_t seniority = 0;  // among tenants, the lower goes first
  int num_tracks = 0;
  const Sequence* head = nullptr;  // its first track, as of the last sorting
  int num_blocked_steps = 0;       // since its head last caught up
  // When it last ran a track, and was last granted prompt tokens, by the scheduler's count.
  int64_t last_run = 0;
  int64_t last_prompt = 0;
  Step step;
};

// The order in which tracks get places in the batch and pages. Not thread-safe.
//
// Levels go strictly one after another. Within a level it is round-robin: every tenant's first
// track, then every tenant's second, and so on. A tenant's own tracks go by priority, and then
// round-robin over its requests, oldest first.
//
// The order changes only as tracks come and go, so the first always advances. The exception is a
// pool too small for every tenant's first track, in which tenants take turns.
class FairOrder {
 public:
  using Queues = std::map<std::pair<int, Tenant>, TenantQueue>;

  // `num_slots` is the pool's size in tokens.
  FairOrder(int64_t num_slots, int prefill_chunk)
      : num_slots_(num_slots), prefill_chunk_(prefill_chunk) {}

  void Add(Sequence& track);
  // Does nothing if the track has been removed already.
  void Remove(Sequence& track);

  // Brings tracks() and each track's place up to date. Allocates nothing.
  void Sort();
  std::span<Sequence* const> tracks() const { return tracks_; }
  Queues& queues() { return queues_; }

  // Whether the queue's head has waited for pages for so long that nobody may pass it.
  static bool IsOverdue(const TenantQueue& queue);

  // Moves tenants up or down for the heads that were blocked in this step.
  void EndStep();

 private:
  void NumberWithinRequests();
  void NumberWithinTenants();
  bool IsWithinShare(const TenantQueue& queue) const;
  void Promote(TenantQueue& queue);
  void DemoteLargestBefore(const TenantQueue& blocked);

  const int64_t num_slots_;
  const int prefill_chunk_;
  std::vector<Sequence*> tracks_;
  bool is_sorted_ = true;
  Queues queues_;
  int64_t first_seniority_ = 0;
  int64_t last_seniority_ = 0;
  int64_t step_ = 1;
  int64_t turn_end_ = 0;  // the step until which a promoted tenant stays first
};

}  // namespace kvrelay
