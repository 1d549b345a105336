#include "kernels/page_memory.h"

#include <new>
#include <utility>

namespace kvrelay {

PageMemory::PageMemory(std::unique_ptr<AddressSpace> space, std::vector<SheetArray> arrays,
                       int num_ids)
    : space_(std::move(space)),
      data_(space_->data()),
      granule_bytes_(space_->granule_bytes()),
      arrays_(std::move(arrays)),
      is_committed_(num_ids),
      was_queued_(num_ids) {}

// Visits each granule that the page touches, once for each of its sheets that lies there.
template <typename Visit>
void PageMemory::ForEachGranule(PageId page, Visit visit) const {
  for (const SheetArray& array : arrays_) {
    for (int64_t sheet = 0; array.sheet_bytes > 0 && sheet < array.sheets_per_page; ++sheet) {
      const int64_t offset = array.OffsetOf(page, sheet);
      const int64_t last = (offset + array.sheet_bytes - 1) / granule_bytes_;
      for (int64_t granule = offset / granule_bytes_; granule <= last; ++granule) visit(granule);
    }
  }
}

bool PageMemory::CommitSlowly(PageId page) {
  const std::lock_guard lock(mutex_);
  if (is_committed_[page]) return true;
  int64_t num_taken = 0;
  bool has_failed = false;
  ForEachGranule(page, [&](int64_t granule) {
    if (has_failed) return;
    if (!granules_.contains(granule)) {
      if ((has_failed = !space_->Map(granule))) return;
      committed_bytes_ += granule_bytes_;
    }
    ++granules_[granule].num_sheets;
    ++num_taken;
  });
  if (!has_failed) return is_committed_[page] = true;
  ForEachGranule(page, [&](int64_t granule) {
    if (num_taken-- > 0) Drop(granule);
  });
  return false;
}

void PageMemory::Drop(int64_t granule) {
  if (--granules_.at(granule).num_sheets > 0) return;
  granules_.erase(granule);
  space_->Unmap(granule);
  committed_bytes_ -= granule_bytes_;
}

void PageMemory::Require(std::span<const PageId> pages) {
  for (const PageId page : pages) {
    if (!Commit(page)) throw std::bad_alloc();
  }
}

void PageMemory::Prepare(PageId page) {
  const std::lock_guard lock(queue_mutex_);
  if (was_queued_[page]) return;
  was_queued_[page] = true;
  if (!thread_.joinable()) {
    queue_.reserve(was_queued_.size());
    thread_ = std::jthread([this](const std::stop_token& stop) { Work(stop); });
  }
  queue_.push_back(page);
  queue_changed_.notify_all();
}

void PageMemory::Warm(PageId page) {
  if (!Commit(page)) return;  // The failure is reported when the page is really needed.
  ForEachGranule(page, [&](int64_t granule) {
    std::unique_lock lock(mutex_);
    if (std::exchange(granules_.at(granule).is_warm, true)) return;
    lock.unlock();
    space_->Warm(granule);
  });
}

void PageMemory::Work(const std::stop_token& stop) {
  std::unique_lock lock(queue_mutex_);
  while (queue_changed_.wait(lock, stop, [this] { return num_taken_ < queue_.size(); }) &&
         !stop.stop_requested()) {
    const PageId page = queue_[num_taken_++];
    is_working_ = true;
    lock.unlock();
    Warm(page);
    lock.lock();
    is_working_ = false;
    queue_changed_.notify_all();
  }
}

void PageMemory::Discard(std::span<const PageId> pages) {
  std::unique_lock queue_lock(queue_mutex_);
  for (const PageId page : std::span(queue_).subspan(num_taken_)) was_queued_[page] = false;
  queue_.clear();
  num_taken_ = 0;
  queue_changed_.wait(queue_lock, [this] { return !is_working_; });

  const std::lock_guard lock(mutex_);
  for (const PageId page : pages) {
    was_queued_[page] = false;
    if (is_committed_[page].exchange(false)) {
      ForEachGranule(page, [this](int64_t granule) { Drop(granule); });
    }
  }
}

}  // namespace kvrelay
