#pragma once

#include <absl/functional/function_ref.h>

#include <cstdint>
#include <functional>
#include <vector>

#include "common/engine/shelf.h"
#include "common/engine/track.h"
#include "common/kv/kv_cache.h"

namespace kvrelay {

struct StepBudget {
  int max_batch = 64;       // tracks in a step, and apart from those, tracks importing
  int prefill_chunk = 256;  // prompt tokens in a step; a track that lacks one token rides free
};

struct StepPlan {
  struct Work {
    Track* track;
    int num_tokens;  // from track->num_computed on
  };

  struct Restore {
    Track* track;
    SlotRange slots;  // from its base's saved copy
  };

  std::vector<PageCopy> copies;  // to run in order, before anything else touches a page
  std::vector<Restore> restores;
  std::vector<Track*> admitted;
  std::vector<Work> work;
};

// Decides which tracks get pages and compute in each step: oldest first, and when pages run out
// the shelf gives its up and then the newest do, so the oldest always advances. A track of a lower
// priority number counts as older. No threads, no I/O.
class Scheduler {
 public:
  // When a page is refused memory, `find_memory` runs the copies planned so far and frees what it
  // can.
  using FindMemory = std::function<void(std::span<const PageCopy>)>;
  Scheduler(KvCache& cache, Shelf& shelf, StepBudget budget, FindMemory find_memory = nullptr)
      : cache_(cache), shelf_(shelf), budget_(budget), find_memory_(std::move(find_memory)) {}

  // The track must fit the empty pool, and must stay in place until it is removed.
  void Add(Track& track);
  // Also lets go of its pages.
  void Remove(Track& track);

  // Reserves pages for all that it plans. The result is valid until the next call.
  StepPlan& Schedule();

  // Between steps: takes pages from others until `attempt()` gets `track` room, or as many as it
  // can and returns false.
  bool MakeRoom(const Track& track, absl::FunctionRef<Grant()> attempt);

  // Oldest first.
  std::span<Track* const> tracks() const { return tracks_; }
  int64_t num_preemptions() const { return num_preemptions_; }

 private:
  // What is left while a step is being planned.
  struct Room {
    int num_seats;
    int num_imports;
    int num_prompt_tokens;
    int64_t num_spare_pages = 0;  // promised to the older tracks, to fork and grow into
    bool is_admitting = true;
  };

  int64_t SparePagesFor(const Track& track) const;
  bool Admit(size_t index, Room& room);
  Sequence Resume(Track& track, int num_base_slots);
  bool Grow(size_t index);
  bool Insist(size_t index, absl::FunctionRef<Grant()> attempt);
  bool FreeSomeFor(size_t index);

  KvCache& cache_;
  Shelf& shelf_;
  const StepBudget budget_;
  const FindMemory find_memory_;
  std::vector<Track*> tracks_;  // oldest first
  StepPlan plan_;
  int64_t num_preemptions_ = 0;
};

}  // namespace kvrelay
