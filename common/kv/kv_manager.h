#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "common/base/task_queue.h"
#include "common/base/tenant.h"
#include "common/base/token.h"
#include "common/kv/edit_plan.h"
#include "common/kv/kv_ops.h"
#include "common/kv/page_pool.h"
#include "common/kv/page_table.h"
#include "common/kv/provenance.h"
#include "common/kv/session_kv.h"

namespace kvrelay {

// The KV that a sequence can start from.
struct ReusedKv {
  PageTable table;
  // The slots that follow the table's and must be swapped in. Even if this range is empty,
  // `swapped.end` is the number of slots that need not be computed.
  SlotRange swapped;
  // The tokens that the prefix cache has pages for. The table may be shorter, because it
  // must end at a hybrid's snapshot, or after the window pages that the sequence needs.
  int num_known_tokens = 0;
};

// Decides which pages hold whose KV: those of running sequences, of the prefix cache and of idle
// sessions. It deals in integers and never touches a byte of KV. Whenever bytes must move, it
// queues a KvOp. The caller takes the ops and has them run, in order, before any page is read or
// written and before any other thread hears of a result.
//
// Not thread-safe: it belongs to the engine thread. It must outlive its tables and handles.
class KvManager {
 public:
  // A KvHandle that is dropped posts its release to `tasks`. Without that queue the release is
  // immediate, so handles must stay on this thread.
  explicit KvManager(const KvManagerOptions& options, TaskQueue* tasks = nullptr);
  KvManager(const KvManager&) = delete;
  KvManager& operator=(const KvManager&) = delete;
  ~KvManager();

  int page_size() const { return page_size_; }
  int num_pages() const { return num_pages_; }
  bool is_hybrid() const { return pool_.shares().state > 0; }
  // In tokens, or 0 for a model without window pages.
  int window_size() const { return window_size_; }
  // Whole pages that are free, or held only by the prefix cache.
  int num_available_pages() const {
    return static_cast<int>(pool_.num_available_shares() / PoolShares::kWholePage);
  }
  PageCounts counts() const { return pool_.counts(); }
  const PrefixIndex& prefix_index() const { return pool_.index(); }

  // --- Sequences. PageTable has Reserve(), Fork(), Truncate() and Publish(). ---

  PageTable NewTable() { return PageTable(*this); }
  // A table that starts with as many whole pages of `tokens` as the prefix cache has, with the
  // attachments that it takes to go on from there.
  PageTable Match(std::span<const Token> tokens, CacheScope scope = {}) {
    return WithAttachments(MatchPages(tokens, scope), WindowTable::kAll);
  }

  // The longest start of `tokens` that has KV already, either in the prefix cache or in the first
  // `num_base_slots` of `base`, which may be null. Notes in `provenance` whether that KV is
  // foreign. A hybrid's base serves only if its state stands for exactly those slots. Takes no free
  // page and queues no op, so the result may simply be dropped.
  //
  // With a sliding window, the result holds the window pages from `first_kept_slot` on, even if
  // they lie behind the window.
  ReusedKv Reuse(std::span<const Token> tokens, Tenant tenant, Provenance& provenance,
                 SessionKv* base, int num_base_slots, int first_kept_slot = WindowTable::kAll);
  // Fills `slots` of `table`, which has room for them, from the swapped-out copy of `base`. If the
  // copy proves to be damaged, the failure names `owner`.
  void SwapIn(const SessionKv& base, SlotRange slots, PageTable& table, uint64_t owner);
  // Copies the first `num_slots` of `table` to host memory, so that the table may be dropped.
  KvHandle SwapOut(const PageTable& table, int num_slots);

  // Edits `table`, whose provenance is then plan.provenance(). A refusal changes nothing.
  Grant Edit(PageTable& table, const EditPlan& plan);

  // The pages that a fork of a sequence of `num_tokens` copies before it can grow: all of them in
  // the contiguous layout. In the paged one it is zero, as a copy of the last page counts as
  // growth. A hybrid's fork also needs a state of its own.
  int NumPagesCopiedByFork(int num_tokens) const;

  // --- Idle sessions ---

  // Keeps `table` for as long as the handle lives, or until the pages are needed.
  KvHandle Keep(PageTable table, const Provenance& provenance);
  // The first `num_slots` of `kv`, wherever they are. `provenance` is that of the result. Takes no
  // page. No op may be waiting to run.
  KvHandle Fork(const SessionKv& kv, int num_slots, const Provenance& provenance);
  // Takes the pages of the least recently used session, and swaps its KV out unless its tokens can
  // rebuild it. Returns false if no session has pages.
  bool EvictSession();
  // Has EvictSession() take `kv` before any KV that has not been demoted.
  void Demote(SessionKv& kv) { idle_.Demote(kv); }
  // Pages held only by idle sessions. The time that this takes grows with their number.
  int CountReclaimablePages() const;
  // Whether evicting all idle sessions and dropping `victims` would free at least `num_pages`.
  bool CanFree(int64_t num_pages, std::span<const PageTable* const> victims) const;

  // --- Ops ---

  bool has_ops() const { return !ops_.empty(); }
  // Replaces the contents of `ops` by those queued since the last call. Both keep their capacity.
  void TakeOps(std::vector<KvOp>& ops);

  // --- Changes to the prefix cache. Both are PrefixIndex's. ---

  void RecordEvents() { pool_.index().RecordEvents(); }
  std::vector<CacheEvent> TakeEvents() { return pool_.index().TakeEvents(); }

  // --- For KvMemoryManager ---

  const PageAllocator& allocator() const { return pool_.allocator(); }
  // Frees the `count` least recently used pages or attachments of the prefix cache, or all.
  void EvictCached(int count) { pool_.Evict(count); }
  // Ends a period, and frees the pages that have been cached for more than `num_periods`.
  void ExpireCached(int num_periods) { pool_.Expire(num_periods); }
  // The free pages that may still have memory, which the caller is about to release.
  std::vector<PageId> CollectFreePages() { return pool_.allocator().CollectFree(); }
  std::span<const PageId> free_attachments() const { return pool_.free_attachments(); }

  // Aborts unless all the records agree. For tests.
  void CheckInvariants() const { pool_.CheckInvariants(); }

 private:
  friend class PageTable;

  PageTable MatchPages(std::span<const Token> tokens, CacheScope scope);
  int FirstWindowSlot(int num_slots, int first_kept_slot) const;
  int CountUsablePages(std::span<const PageId> matched, int first_kept_slot) const;
  PageTable WithAttachments(PageTable matched, int first_kept_slot);
  bool CanStartFrom(const SessionKv& base, int num_slots, int first_kept_slot) const;
  std::shared_ptr<const SwappedKv> QueueSwapOut(const PageTable& table, int num_slots);

  const int num_pages_;
  const int page_size_;
  const int window_size_;
  PagePool pool_;
  IdleSessions idle_;
  std::vector<KvOp> ops_;
};

}  // namespace kvrelay
