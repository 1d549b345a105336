#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "kernels/cpu/shared_slab.h"
#include "kernels/cpu/thread_pool.h"

namespace kvrelay {

// Places matrices end to end, so that small ones share huge pages. A slab goes back to the system
// with the last matrix in it. Not thread-safe.
class WeightArena {
 public:
  // If `is_shared`, and as far as the system allows, keeps one copy of each slab among the arenas
  // of this user that run on the same NUMA nodes, in any process. Slabs are equal if the same
  // matrices were allocated in the same order. `pool` must outlive the arena.
  WeightArena(ThreadPool& pool, bool is_shared);

  // Zeroed, and aligned to a cache line. Fill it before the next call of either method, which may
  // make it read-only. Throws std::bad_alloc.
  std::shared_ptr<std::byte> Allocate(int64_t size_bytes);

  // Shares the last slab. Call it after each model, so that the next one starts a new slab.
  void FinishModel();

 private:
  std::shared_ptr<std::byte> StartSlab(int64_t size_bytes);
  void FinishSlab();

  ThreadPool& pool_;
  const std::string shared_name_;  // Empty if the slabs are private.
  int64_t model_bytes_ = 0;        // Allocated since FinishModel().

  // The slab that is being filled.
  std::weak_ptr<std::byte> slab_;
  std::weak_ptr<SharedSlab> shared_slab_;  // Its owner, unless it is private.
  int64_t capacity_bytes_ = 0;
  int64_t used_bytes_ = 0;
};

}  // namespace kvrelay
