#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include "common/base/clock.h"
#include "common/kv/kv_cache.h"
#include "kernels/kv_store.h"

namespace kvrelay {

// Joins a KvCache to a KvStore: has pages given memory before they are needed, and gives that of
// the unused ones back. Whatever gives memory back needs every PageCopy to have been run.
// Not thread-safe: it belongs to the engine thread.
class KvMemoryManager {
 public:
  // Cached pages are given up after `idle_time` without a hit, or up to a quarter of it later.
  KvMemoryManager(KvStore& store, Duration idle_time, PoolKnobs knobs = {});

  KvCache& cache() { return cache_; }

  // Prepares the next `num_pages` of a paged pool.
  void LookAhead(int num_pages);
  // Prepares the page into which a sequence will grow in its extent.
  void LookAhead(const PageTable& sequence);

  // Between steps: expires cached pages when it is time, and keeps extents within the pool's size.
  // If need be, `give_up_some` is asked to let go of held pages, until it returns false.
  void Tend(TimePoint now, absl::FunctionRef<bool()> give_up_some);
  int64_t committed_bytes() const { return store_.committed_bytes(); }
  // When Tend() may next have something to do for an idle pool.
  TimePoint next_expiry() const { return next_expiry_; }

  // Gives back the memory of the free pages, or of the cached ones too.
  void ReleaseFree();
  void ReleaseAll();

 private:
  void KeepWithinSize(absl::FunctionRef<bool()> give_up_some);

  KvStore& store_;
  const Duration period_;
  KvCache cache_;
  TimePoint next_expiry_;
  int64_t max_bytes_;  // committed ones, beyond which extents are trimmed
};

// The extents with which a pool of `num_pages` serves `max_batch` sequences of `max_context`.
absl::StatusOr<PoolLayout> ContiguousLayout(int num_pages, int page_size, int max_context,
                                            int max_batch, bool is_by_layer);

}  // namespace kvrelay
