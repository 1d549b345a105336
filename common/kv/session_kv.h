#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "common/base/task_queue.h"
#include "common/kv/page_table.h"
#include "common/kv/snapshot.h"
#include "common/kv/swapped_kv.h"

namespace kvrelay {

// Where a SessionKv was at one moment.
struct KvLocation {
  bool is_in_pool = false;
  bool is_swapped = false;  // it has a copy outside the pool, perhaps as well as pages
  bool is_foreign = false;  // as in Provenance, for its pages
  std::vector<PageId> pages;
  std::vector<PageId> shared_pages;
  StateId state = kNoState;
  std::vector<PageId> window_pages = {};  // those that it holds
};

// KV that no request is using. It is in pages, in a swapped-out copy, in both or, if its tokens can
// rebuild it, in neither. Its methods are for the engine thread only.
class SessionKv {
 public:
  // KV that has no pages. This may be called on any thread.
  static KvHandle FromSwapped(std::shared_ptr<const SwappedKv> swapped);

  KvLocation Locate() const;
  // In a hybrid, the number of tokens that its recurrent state stands for, or 0 if it has none.
  int num_state_tokens() const;
  // Gives it a copy to fall back on, so that eviction need not make one.
  void set_swapped(std::shared_ptr<const SwappedKv> swapped) { swapped_ = std::move(swapped); }

 private:
  friend class IdleSessions;
  friend class KvManager;

  std::optional<PageTable> table_;
  std::shared_ptr<const SwappedKv> swapped_;
  bool is_foreign_ = false;
  bool is_demoted_ = false;
  // Whether eviction may skip the swap-out: tokens can rebuild the KV, or its last handle is gone.
  std::atomic<bool> may_be_dropped_ = false;
  std::list<SessionKv*>::iterator lru_entry_;  // valid while it has a table
};

// The part of a KvManager that lists the SessionKvs which have pages, in order of use.
// Not thread-safe.
class IdleSessions {
 public:
  // See KvManager's constructor for `tasks`.
  explicit IdleSessions(TaskQueue* tasks) : tasks_(tasks) {}

  KvHandle Add(PageTable table, bool can_rebuild, bool is_foreign);
  // Makes `kv`, which has pages, the most recently used.
  void Touch(SessionKv& kv) { ListOf(kv).splice(ListOf(kv).end(), ListOf(kv), kv.lru_entry_); }
  // From now on, `kv` counts as older than any KV that has not been demoted.
  void Demote(SessionKv& kv);
  // The least recently used, or null if there is none.
  SessionKv* oldest() const;
  // Releases the pages of `kv`, if it has any, and takes it off the list.
  void TakePages(SessionKv& kv);

  // How many of a page's holders are idle sessions.
  int NumHolds(PageId page) const;
  // The shares of the pool that have no other holders.
  int64_t CountSoleShares(const PagePool& pool) const;

 private:
  void Abandon(std::unique_ptr<SessionKv> kv);
  std::list<SessionKv*>& ListOf(const SessionKv& kv) { return kv.is_demoted_ ? demoted_ : lru_; }

  TaskQueue* const tasks_;
  std::list<SessionKv*> lru_;      // least recently used first
  std::list<SessionKv*> demoted_;  // likewise
  std::unordered_map<PageId, int> num_holds_;
};

}  // namespace kvrelay
