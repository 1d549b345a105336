#pragma once

#include <absl/functional/function_ref.h>

#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "common/kv/prefix_index.h"

namespace kvrelay {

class PagePool;

// Whether the prefix cache should get a copy of a sequence's state at some position.
enum class SnapshotKind {
  kNone,
  kLasting,
  kRolling,  // The sequence's next rolling snapshot replaces it.
};
using SnapshotPolicy = absl::FunctionRef<SnapshotKind(int num_tokens)>;

// The part of a hybrid's PageTable that holds its recurrent state. Unlike pages, a state cannot be
// cut back: it stands for exactly num_tokens() tokens. A pass updates it in place, unless it is
// shared or published. Then the pass writes another, so neither a fork nor a cache hit copies it.
//
// For other models it holds nothing, and needs no room. Move-only, and not thread-safe.
class StateTable {
 public:
  explicit StateTable(PagePool& pool) : pool_(&pool) {}
  StateTable(StateTable&& other) noexcept : pool_(other.pool_) { *this = std::move(other); }
  StateTable& operator=(StateTable&& other) noexcept;
  ~StateTable();

  int num_tokens() const { return num_tokens_; }
  // The state after num_tokens(), or kNoState if that is 0.
  StateId current() const;
  // Where the state after more tokens goes, once Reserve() has succeeded. It stays the same from
  // pass to pass, unless the table is forked or a draft is accepted.
  StateId target() const;
  // Calls `visit` for each of the pool's ids that it holds.
  void ForEachHeld(absl::FunctionRef<void(PageId)> visit) const;

  // What Reserve() would take from the pool.
  int SharesToReserve() const;
  // Provides a target. Returns false if there is no room or no memory for one.
  bool Reserve();
  // Whether only the prefix cache keeps the current state from being the target, and the way to end
  // that. It lets a sequence run in a pool that has room for a single state.
  bool CanWithdraw() const;
  void Withdraw();

  // --- A pass. Its drafts are reserved first, and are planned after its tokens. ---

  // Provides a state for each of `count` drafts, or else for none.
  bool ReserveDrafts(int count);
  // Plans the runs of the next `num_tokens`. It takes the snapshots that `policy` wants, at
  // multiples of `page_size`, as far as the pool has room available.
  void PlanPass(int num_tokens, int page_size, SnapshotPolicy policy);
  // Plans the next draft, which follows the draft `parent`, or the tokens if that is negative.
  void PlanDraft(int parent);
  // Their rows count from the sequence's first.
  std::span<const StateRun> runs() const { return runs_; }

  // Says that the target has been written, by a pass or a transfer, and stands for `num_tokens`.
  void NoteWritten(int num_tokens);
  // Goes on with the state of a draft that follows the current state.
  void AcceptDraft(int index, SnapshotPolicy policy);
  void ReleaseDrafts();

  // --- The prefix cache's lower tiers ---

  // Makes the target the snapshot after `num_tokens`, which a load is to write. The table can then
  // only be published and dropped.
  void ExpectSnapshot(int num_tokens);
  // The snapshots that it holds, by their number of tokens.
  std::map<int, StateId> ListSnapshots() const;

 private:
  friend class KvManager;
  friend class PageTable;

  // A snapshot waits here until its page has been published, or while it is being saved.
  struct Pending {
    PageId state;
    int num_tokens;
    SnapshotKind kind;
  };

  // Starts an empty table from a state that somebody else holds or has published.
  void Share(PageId state, int num_tokens);
  // It lacks the current state if that stands for more than `num_tokens`.
  StateTable Fork(int num_tokens) const;
  // Releases the snapshots of up to `num_tokens`. One of exactly that many is first published, as
  // that of `prefix`, if there is one.
  void Publish(int num_tokens, std::optional<Prefix> prefix);
  SnapshotKind WantedAt(int num_tokens, SnapshotPolicy policy) const;

  PagePool* pool_;
  PageId current_ = kNoPage;
  PageId next_ = kNoPage;  // The target, unless `current_` is.
  int num_tokens_ = 0;
  int last_snapshot_ = 0;  // No snapshot of up to this many tokens is taken any more.
  Prefix rolling_;         // Of the last rolling snapshot that it has published, if any.
  std::vector<Pending> pending_;
  std::vector<PageId> drafts_;  // An accepted one is kNoPage.
  std::vector<StateRun> runs_;
  int num_planned_drafts_ = 0;
};

}  // namespace kvrelay
