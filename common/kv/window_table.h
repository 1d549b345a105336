#pragma once

#include <absl/functional/function_ref.h>

#include <cstdint>
#include <limits>
#include <span>
#include <utility>
#include <vector>

#include "common/kv/kv_ops.h"
#include "common/kv/prefix_index.h"

namespace kvrelay {

class PagePool;

// The part of a PageTable that holds the window pages of a model with a sliding window. It has an
// entry for each of the table's pages, but only those near the window need be held: earlier ones
// are released, and later ones are allocated as the window gets to them. By default it holds all.
//
// For other models it is empty, and needs no room. Move-only, and not thread-safe.
class WindowTable {
 public:
  static constexpr int kAll = std::numeric_limits<int>::max();

  explicit WindowTable(PagePool& pool) : pool_(&pool) {}
  WindowTable(WindowTable&& other) noexcept : pool_(other.pool_) { *this = std::move(other); }
  WindowTable& operator=(WindowTable&& other) noexcept;
  ~WindowTable() { Truncate(0); }

  // The ids by which the KvStore knows them, or kNoPage for those that are not held.
  std::span<const PageId> pages() const { return pages_; }
  // Calls `visit` for each of the pool's ids that it holds.
  void ForEachHeld(absl::FunctionRef<void(PageId)> visit) const;
  // Whether it holds all of the entries [first, end). True for a model without a window.
  bool Holds(int first, int end) const;

  // Limits PageTable::Reserve() to the entries [first, end). It then allocates those of them that
  // come after all that are held.
  void Want(int first, int end) { wanted_ = {first, end}; }
  void ReleaseBefore(int index);

 private:
  friend class KvManager;
  friend class PageTable;

  bool has_window() const;
  PageId PoolIdAt(int index) const;
  // Adds an entry with the pool's `page`, which is kNoPage or is held or published already.
  void Share(PageId page);
  WindowTable Fork(int num_pages) const;
  void Truncate(int num_pages);

  // The entries that are to be allocated in a table of `num_pages`.
  SlotRange Missing(int num_pages) const;
  // `appends_to_last` says that the last entry is partly filled, and is about to be written.
  int64_t SharesToGrow(int num_pages, bool appends_to_last) const;
  // The pool must have the room. Returns false if the device refuses the memory.
  bool Grow(int num_pages, bool appends_to_last, std::vector<KvOp>& ops);
  bool OwnLastPage(std::vector<KvOp>& ops);

  void Publish(int index, Prefix prefix);

  PagePool* pool_;
  std::vector<PageId> pages_;
  int num_released_ = 0;  // None of this many first entries is held.
  SlotRange wanted_ = {0, kAll};
};

}  // namespace kvrelay
