#pragma once

#include <map>
#include <memory>
#include <span>
#include <utility>

#include "common/base/task_queue.h"
#include "common/kv/page_table.h"
#include "kernels/kv_store.h"

namespace kvrelay {

// Lets another thread read or write a sequence's pages: whatever becomes of the request, they are
// not reused while this lives. The table must not grow meanwhile, but its window may move on, as
// long as it keeps the window pages that the other thread uses. Move-only, usable on any thread,
// and must not outlive the engine, whose task queue is `tasks`. It must be created on the engine
// thread.
class PinnedPages {
 public:
  PinnedPages(std::shared_ptr<PageTable> table, KvStore& store, TaskQueue& tasks)
      : table_(std::move(table)),
        first_state_(table_->state().current()),
        final_state_(table_->final_state()),
        snapshots_(table_->state().ListSnapshots()),
        store_(store),
        tasks_(tasks) {}
  PinnedPages(PinnedPages&&) = default;

  ~PinnedPages() {
    // Only the engine thread may touch the pool, so the reference goes there to be dropped.
    if (table_) tasks_.Post([table = std::move(table_)] {});
  }

  KvStore& store() const { return store_; }
  KvSlots Slots(int layer, int first, int count) const {
    return table_->lists().Slots(store_.geometry(), layer, first, count);
  }
  // A recurrent layer's part of the state that the sequence had when it was pinned, and of the one
  // that stands for all its slots once they are written. The two may be the same memory.
  KvSlots FirstState(int layer) const { return {{&first_state_, 1}, layer, 0, 1}; }
  KvSlots FinalState(int layer) const { return {{&final_state_, 1}, layer, 0, 1}; }

  // For the lower tiers, while the table stands still: whether it holds the window page or the
  // snapshot of the page at `index`, and one layer of that page or of its attachment.
  bool HasAttachment(int index) const {
    if (store_.geometry().window.size > 0) return table_->window().Holds(index, index + 1);
    return snapshots_.contains((index + 1) * store_.geometry().page_size);
  }
  KvSlots PageAt(int index, int layer) const {
    const int page_size = store_.geometry().page_size;
    if (store_.geometry().ShapeOf(layer).has_pages())
      return Slots(layer, index * page_size, page_size);
    return {{&snapshots_.at((index + 1) * page_size), 1}, layer, 0, 1};
  }

  // These two are PageTable's, and so are for the engine thread only.
  PageTable Fork() const { return table_->Fork(); }
  PinnedPages Select(std::span<const int> indices, int num_tokens) const {
    return {std::make_shared<PageTable>(table_->Select(indices, num_tokens)), store_, tasks_};
  }

 private:
  std::shared_ptr<PageTable> table_;
  StateId first_state_;
  StateId final_state_;
  std::map<int, StateId> snapshots_;
  KvStore& store_;
  TaskQueue& tasks_;
};

}  // namespace kvrelay
