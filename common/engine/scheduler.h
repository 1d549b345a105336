#pragma once

#include <absl/functional/function_ref.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "common/engine/fair_order.h"
#include "common/engine/sequence.h"
#include "common/kv/kv_cache.h"
#include "common/kv/session_kv.h"

namespace kvrelay {

struct StepBudget {
  int max_batch = 64;       // tracks in a step, and apart from those, tracks importing
  int prefill_chunk = 256;  // prompt tokens in a step; a track that lacks one token rides free
};

struct StepPlan {
  struct Work {
    Sequence* track;
    int num_tokens;  // from track->num_computed on
  };

  struct Restore {
    Sequence* track;
    SlotRange slots;  // from its base's saved copy
  };

  std::vector<PageCopy> copies;  // to run in order, before anything else touches a page
  std::vector<Restore> restores;
  std::vector<Sequence*> admitted;
  std::vector<Work> work;
};

// Decides which tracks get pages and compute in each step: they go in FairOrder, and tenants
// share a step's prompt tokens equally. When pages run out, the shelf gives its up and then the
// last tracks do, so the first always advances. No threads, no I/O.
class Scheduler {
 public:
  // When a page is refused memory, `find_memory` runs the copies planned so far and frees what it
  // can.
  using FindMemory = std::function<void(std::span<const PageCopy>)>;
  Scheduler(KvCache& cache, SessionKvCache& shelf, StepBudget budget,
            FindMemory find_memory = nullptr);

  // The track must fit the empty pool, and must stay in place until it is removed.
  void Add(Sequence& track) { order_.Add(track); }
  // Also lets go of its pages.
  void Remove(Sequence& track);

  // Reserves pages for all that it plans. The result is valid until the next call.
  StepPlan& Schedule();

  // Between steps: takes pages from others until `attempt()` gets `track` room, or as many as it
  // can and returns false.
  bool MakeRoom(const Sequence& track, absl::FunctionRef<Grant()> attempt);

  // In order, unless some have come or gone since the last plan.
  std::span<Sequence* const> tracks() const { return order_.tracks(); }
  int64_t num_preemptions() const { return num_preemptions_; }

 private:
  // What is left while a step is being planned.
  struct Room {
    int num_seats;
    int num_imports;
    int last_seated_level = 0;
    // Of the tracks so far: their pages, with shared ones counted for each, and one each to grow.
    int64_t num_held_pages = 0;
    int64_t num_growth_pages = 0;
    // Once a track waits for pages that later ones could take, only heads on its level may pass it,
    // and only until it is overdue.
    std::optional<int> blocked_level;
    bool lets_heads_pass = true;
  };

  int64_t SparePagesFor(const Sequence& track) const;
  bool Admit(size_t index, Room& room);
  bool MayPassPrompts(const Sequence& track) const;
  PageTable Resume(Sequence& track, int num_base_slots);
  int64_t PagesToAdmit(size_t index, const PageTable& kv, const Room& room) const;
  bool CanFree(size_t index, int64_t num_pages) const;
  static void Block(const Sequence& track, bool holds_up_others, Room& room);
  void Seat(Sequence& track, Room& room);
  void TrimToBatch();
  void GrantPromptTokens();
  void SpendPromptTokens();
  bool Grow(size_t index);
  bool Insist(size_t index, absl::FunctionRef<Grant()> attempt);
  bool FreeSomeFor(size_t index, bool is_newcomer);

  KvCache& cache_;
  SessionKvCache& shelf_;
  const StepBudget budget_;
  const FindMemory find_memory_;
  const int num_pages_;
  FairOrder order_;
  std::vector<TenantQueue*> prompt_queues_;  // those with prompts in the step being planned
  std::vector<int> short_tokens_;            // [work] those that it gets for being a short prompt
  StepPlan plan_;
  int64_t num_preemptions_ = 0;
  int64_t num_turns_ = 0;  // counts the times that a tenant was served
};

}  // namespace kvrelay
