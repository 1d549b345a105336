#pragma once

#include <absl/status/status.h>

#include <atomic>
#include <list>
#include <memory>
#include <optional>
#include <span>
#include <unordered_map>

#include "common/base/task_queue.h"
#include "common/kv/kv_cache.h"
#include "common/kv/snapshot.h"
#include "kernels/kv_store.h"

namespace kvrelay {

// A copy of a sequence's KV outside the pool. Immutable.
class SwappedKv {
 public:
  virtual ~SwappedKv() = default;
  // Writes `slots` of every layer to the same slots of `pages`. Fails if the copy is damaged.
  virtual absl::Status Restore(SlotRange slots, std::span<const PageId> pages,
                               KvStore& store) const = 0;
  // Its first `num_slots` in less memory, or null if it takes none.
  virtual std::shared_ptr<const SwappedKv> Shrink(int /*num_slots*/) const { return nullptr; }
};

// KV that no request is using: in pages, in a saved copy, in both or, if its tokens can rebuild it,
// in neither. Engine thread only.
class SessionKv {
 public:
  // Each is null if it is not there.
  const PageTable* pages() const { return pages_ ? &*pages_ : nullptr; }
  const std::shared_ptr<const SwappedKv>& saved() const { return saved_; }

  bool is_publishable() const { return is_publishable_; }

  // Gives it a copy to fall back on, so that eviction need not make one.
  void set_saved(std::shared_ptr<const SwappedKv> saved) { saved_ = std::move(saved); }

 private:
  friend class SessionKvCache;

  std::optional<PageTable> pages_;
  std::shared_ptr<const SwappedKv> saved_;
  bool is_publishable_ = false;
  std::atomic<bool> can_be_dropped_ = false;
  std::list<SessionKv*>::iterator place_;  // valid while it has pages
};

// Keeps KV between requests, and gives up its pages whenever a request needs them.
// Not thread-safe: it belongs to the engine thread.
class SessionKvCache {
 public:
  SessionKvCache(const KvStore& store, TaskQueue& mailbox) : store_(store), mailbox_(mailbox) {}

  KvHandle Keep(PageTable pages, bool can_be_rebuilt, bool is_publishable);
  KvHandle Keep(std::shared_ptr<const SwappedKv> saved);
  // The first `num_slots` of `kept`, wherever they are. Takes no page.
  KvHandle Fork(const SessionKv& kept, int num_slots, bool can_be_rebuilt);
  // Copies the first `num_slots` of `pages` to host memory.
  KvHandle Spill(const PageTable& pages, int num_slots);

  // Makes `kept` the last to be evicted.
  void Touch(SessionKv& kept);
  // Takes the pages from the least recently used that has any. Returns false if none has.
  bool Evict();
  // The pages that nobody else holds.
  int CountEvictablePages(const KvCache& cache) const;
  // How many of a page's holders are on the shelf.
  int NumHolds(PageId page) const;

 private:
  KvHandle MakeHandle();
  void TakePages(SessionKv& kept);

  const KvStore& store_;
  TaskQueue& mailbox_;
  std::list<SessionKv*> in_pool_;  // least recently used first
  std::unordered_map<PageId, int> num_holds_;
};

}  // namespace kvrelay
