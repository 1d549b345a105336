#pragma once

#include <optional>
#include <span>
#include <vector>

#include "common/base/token.h"
#include "common/kv/page_lists.h"
#include "common/kv/prefix_index.h"
#include "common/kv/provenance.h"
#include "common/kv/state_table.h"
#include "common/kv/window_table.h"

namespace kvrelay {

class KvManager;
class PagePool;

// The answer to a request for pages.
enum class [[nodiscard]] Grant{
    kOk,
    kNoPages,   // the pool has too few pages, or no free extent
    kNoMemory,  // the pool has the pages, but the device refused memory for one
};

// The pages of one token sequence. Move-only; the pages return to the pool with it. A page that
// several tables share is never written. It also holds a hybrid's recurrent state, or the window
// pages of a model with a sliding window. Not thread-safe: it belongs to the engine thread.
class PageTable {
 public:
  PageTable(PageTable&& other) noexcept;
  PageTable& operator=(PageTable&& other) noexcept;
  ~PageTable();

  // The slots that have been matched or reserved.
  int num_tokens() const { return num_tokens_; }
  std::span<const PageId> pages() const { return pages_; }
  // The leading pages that it has taken from the prefix cache, or has offered to it.
  int num_published_pages() const { return num_published_pages_; }
  // Those of its pages that another table holds too.
  std::vector<PageId> SharedPages() const;
  WindowTable& window() { return window_; }
  const WindowTable& window() const { return window_; }
  PageLists lists() const { return {pages_, window_.pages()}; }
  // Whether it holds the window pages for its slots [first, end), or the model has none.
  bool HoldsWindow(int first, int end) const;
  StateTable& state() { return state_; }
  const StateTable& state() const { return state_; }
  // The state that stands for all its slots, or that will once they have been written.
  StateId final_state() const {
    return state_.num_tokens() == num_tokens_ ? state_.current() : state_.target();
  }
  // Calls `visit` for each of the pool's ids that it holds, attachments included.
  void ForEachHeld(absl::FunctionRef<void(PageId)> visit) const;
  // What those count as, in whole pages.
  int num_held_pages() const;

  // Shares every page with the result, so every slot must have been written. Copies no KV.
  PageTable Fork() const { return Fork(num_tokens_); }
  // The same for the first `num_tokens` slots. The result has no state if that is past them.
  PageTable Fork(int num_tokens) const;
  // A table of `num_tokens` that shares the pages at these indices of this one. Its state is
  // this one's target, which must have been written.
  PageTable Select(std::span<const int> indices, int num_tokens) const;

  // The number of whole pages that Reserve(num_tokens) would take from the pool.
  int PagesToReserve(int num_tokens) const;

  // Makes room for `num_tokens` more, in pages and a state that nobody shares. It queues a copy of
  // the last page if that is shared, and in the contiguous layout of every page that has to move.
  // It also provides the window pages that are wanted, for slots reserved earlier too.
  // kNoPages leaves the pages as they are. After kNoMemory some pages may have moved.
  Grant Reserve(int num_tokens);

  // Keeps the first `num_tokens` slots, which must include all that it has published.
  void Truncate(int num_tokens);

  // Holds all that the prefix cache has attached to its pages, so that this can be saved with them.
  void HoldAttachments();

  // Sizes the table for `num_tokens` in all, so that growing to them allocates no host memory.
  void Expect(int num_tokens);

  // Adds to the prefix cache the whole pages of `written`, the tokens whose KV is in place, as far
  // as `provenance` lets them be shared, and their attachments. A table and its forks have one
  // tenant.
  void Publish(std::span<const Token> written, Tenant tenant = kNoTenant,
               const Provenance& provenance = {});

 private:
  friend class KvManager;
  explicit PageTable(KvManager& manager);

  PagePool& pool() const;
  int page_size() const;
  bool MustCopyToAppend() const;
  std::optional<int> FirstPageToMove() const;
  bool AppendsToLastPage(int num_tokens) const;
  int64_t SharesToAppend(int num_tokens, std::optional<int> first_moved) const;
  int SharesForState(int num_tokens) const;
  Grant Append(int num_tokens, std::optional<int> first_moved);
  bool MoveTo(PageId first_page, int first_moved);
  bool OwnLastPage();
  void KeepPages(size_t count);

  // For edits. `origins` is as EditPlan::page_origins() says.
  int64_t CountToRearrange(std::span<const PageId> held, std::span<const int> origins) const;
  Grant PrepareToRearrange(std::span<const int> origins) const;
  void Rearrange(std::span<const int> origins, int num_tokens);

  KvManager* manager_;
  std::vector<PageId> pages_;
  int num_tokens_ = 0;
  int num_published_pages_ = 0;
  Prefix published_prefix_;  // of those pages, if there are any
  StateTable state_;
  WindowTable window_;
};

}  // namespace kvrelay
