#pragma once

#include <cstdint>

#include "common/base/clock.h"
#include "common/kv/kv_manager.h"
#include "kernels/kv_store.h"

namespace kvrelay {

// The options of a manager for the pages of `store`, which must outlive it.
KvManagerOptions OptionsFor(KvStore& store, uint64_t model_key = 0, PoolKnobs knobs = {});

// Commits the memory of a KvStore's pages shortly before they are needed, and releases that of
// unused ones. A free page may still be the source of a queued op, so all ops must have been run
// before Maintain() or a release.
// Not thread-safe: it belongs to the engine thread.
class KvMemoryManager {
 public:
  // Cached pages are given up after `idle_time` without a hit, or up to a quarter of it later.
  KvMemoryManager(KvManager& kv, KvStore& store, Duration idle_time);

  // Starts to commit the next `num_pages` that any sequence will be given.
  void LookAhead(int num_pages);
  // Starts to commit the page that is set aside for `table` to grow into, if there is one.
  void LookAhead(const PageTable& table);

  // To be called between steps. It expires cached pages when they are due, and keeps committed
  // memory within the pool's size, if need be by evicting idle sessions.
  void Maintain(TimePoint now);
  // When Maintain() may next have something to do for an idle pool.
  TimePoint next_expiry() const { return next_expiry_; }
  int64_t committed_bytes() const { return store_.committed_bytes(); }

  // Releases the memory of the free pages.
  void ReleaseFree();
  // Empties the prefix cache first.
  void ReleaseAll();

 private:
  void KeepWithinSize();

  KvManager& kv_;
  KvStore& store_;
  const Duration period_;
  TimePoint next_expiry_;
  int64_t max_bytes_;  // KeepWithinSize() acts once more than this is committed
};

}  // namespace kvrelay
