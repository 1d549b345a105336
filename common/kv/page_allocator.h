#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "kernels/views.h"

namespace kvrelay {

// Chooses the ids of new pages, and says where a sequence's pages must lie. This is all that the
// paged and the contiguous layout differ in. The default methods let a page lie anywhere.
//
// A page is free, held by a table, or only cached. Its PagePool reports each change of state, and
// limits how many pages are not free. Not thread-safe.
class PageAllocator {
 public:
  // An extent in which no table holds a page, so that a sequence can move into it.
  struct Vacancy {
    PageId first;
    int num_cached;  // these must be evicted before a sequence moves in
  };

  virtual ~PageAllocator() = default;

  int num_ids() const { return static_cast<int>(is_free_.size()); }
  bool IsFree(PageId page) const { return is_free_[page]; }

  // --- Changes of state ---

  // Makes a free page held. `wanted` is the id that would suit the sequence best.
  virtual PageId Allocate(PageId wanted) = 0;
  // A cached page has become held.
  virtual void OnHeld(PageId /*page*/) {}
  // A held page has lost its last holder. It is cached, unless Free() follows.
  virtual void OnReleased(PageId /*page*/) {}
  virtual void Free(PageId page) = 0;

  // --- Where a sequence lies ---

  // The index from which `pages` must move before their table can grow, or nothing if it can grow
  // where it is. From 0 they move to a Vacancy, and otherwise to the ids after those that stay.
  virtual std::optional<int> FirstPageToMove(std::span<const PageId> /*pages*/,
                                             bool /*must_copy_last*/) const {
    return std::nullopt;
  }
  virtual std::optional<Vacancy> FindVacancy() const { return std::nullopt; }
  // Whether a table can grow while it shares pages with another.
  virtual bool can_grow_while_shared() const { return true; }
  // The most runs of consecutive ids that a prefix hit may consist of.
  virtual int max_matched_runs() const { return std::numeric_limits<int>::max(); }

  // --- Memory ---

  // The free pages that `count` calls of Allocate(wanted) would give.
  virtual std::vector<PageId> Upcoming(int count, PageId wanted) const = 0;
  // The next `count` pages, last one first, if they do not depend on which sequence asks.
  virtual std::span<const PageId> NextForAnyone(int /*count*/) const { return {}; }
  // The page that is set aside for the sequence that ends in `last`, if there is one.
  virtual std::optional<PageId> NextAfter(PageId /*last*/) const { return std::nullopt; }
  // A page is being given memory.
  virtual void OnCommitted(PageId /*page*/) {}
  // Lists the free pages that may have memory, and assumes that it is then released.
  virtual std::vector<PageId> CollectFree() = 0;

  // Aborts unless its records agree with `is_held`.
  virtual void CheckInvariants(absl::FunctionRef<bool(PageId)> is_held) const = 0;

 protected:
  explicit PageAllocator(int num_ids) : is_free_(num_ids, true) {}
  void set_free(PageId page, bool is_free) { is_free_[page] = is_free; }

 private:
  std::vector<bool> is_free_;
};

// Any page may follow any other. The lowest ids are used first, unless `highest_first`.
std::unique_ptr<PageAllocator> CreatePagedAllocator(int num_pages, bool highest_first);

// Each growing sequence has consecutive ids, from the start of an extent of its own.
std::unique_ptr<PageAllocator> CreateContiguousAllocator(const PoolLayout& layout);

// The extents with which a pool of `num_pages` serves `max_batch` sequences of `max_context`.
absl::StatusOr<PoolLayout> ContiguousLayout(int num_pages, int page_size, int max_context,
                                            int max_batch, bool is_by_layer);

}  // namespace kvrelay
