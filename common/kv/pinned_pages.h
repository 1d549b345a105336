#pragma once

#include <memory>
#include <utility>

#include "common/base/task_queue.h"
#include "common/kv/kv_cache.h"
#include "kernels/kv_store.h"

namespace kvrelay {

// A transfer's own hold on a sequence's pages: whatever becomes of the request, they are not reused
// until the loan has ended. Move-only, usable on any thread, and must not outlive the engine.
// The sequence must not grow while it is lent.
class PinnedPages {
 public:
  PinnedPages(std::shared_ptr<PageTable> sequence, KvStore& store, TaskQueue& mailbox)
      : sequence_(std::move(sequence)), store_(store), mailbox_(mailbox) {}
  PinnedPages(PinnedPages&&) = default;

  ~PinnedPages() {
    // Only the engine thread may touch the pool, so the reference goes there to be dropped.
    if (sequence_) mailbox_.Post([sequence = std::move(sequence_)] {});
  }

  KvStore& store() const { return store_; }
  // As PageTable's own, and so for the engine thread only.
  PageTable Fork() const { return sequence_->Fork(); }
  PinnedPages Select(std::span<const int> places, int num_tokens) const {
    return {std::make_shared<PageTable>(sequence_->Select(places, num_tokens)), store_, mailbox_};
  }

  KvSlots Slots(int layer, int first, int count) const {
    return {sequence_->pages(), layer, first, count};
  }

 private:
  std::shared_ptr<PageTable> sequence_;
  KvStore& store_;
  TaskQueue& mailbox_;
};

}  // namespace kvrelay
