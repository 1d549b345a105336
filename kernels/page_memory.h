// The memory of a KV pool: addresses for all of it, and physical memory for the pages in use.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <unordered_map>
#include <vector>

#include "kernels/views.h"

namespace kvrelay {

// A range of virtual addresses whose physical memory is mapped and unmapped in fixed-size granules.
// Any thread may call it, but only one at a time may be in Map() or Unmap().
class AddressSpace {
 public:
  virtual ~AddressSpace() = default;

  virtual std::byte* data() const = 0;
  virtual int64_t granule_bytes() const = 0;

  // Makes a granule usable. Returns false if the system has no memory for it.
  virtual bool Map(int64_t granule) = 0;
  // Faults a mapped granule in, so that the first write to it does not wait.
  virtual void Warm(int64_t /*granule*/) {}
  // Nothing may be using the granule.
  virtual void Unmap(int64_t granule) = 0;
};

// A page's KV is stored in several equal pieces, called sheets, such as one for each layer. This
// describes an array [group of pages][sheet of a page][page in group][sheet_bytes], from `offset`
// on.
struct SheetArray {
  int64_t offset = 0;
  int64_t group_pages = 1;
  int64_t sheets_per_page = 1;
  int64_t sheet_bytes = 0;

  int64_t OffsetOf(PageId page, int64_t sheet) const {
    return offset +
           ((page / group_pages * sheets_per_page + sheet) * group_pages + page % group_pages) *
               sheet_bytes;
  }
  // The offset at which the array ends if it holds `num_pages`.
  int64_t End(int64_t num_pages) const {
    const int64_t num_groups = (num_pages + group_pages - 1) / group_pages;
    return offset + num_groups * group_pages * sheets_per_page * sheet_bytes;
  }
};

// Keeps a granule mapped for as long as a committed page lies in it. Thread-safe.
class PageMemory {
 public:
  PageMemory(std::unique_ptr<AddressSpace> space, std::vector<SheetArray> arrays, int num_ids);

  std::byte* data() const { return data_; }
  int64_t committed_bytes() const { return committed_bytes_; }

  // Returns false, changing nothing, if the system has no memory for it.
  bool Commit(PageId page) { return is_committed_[page] || CommitSlowly(page); }
  // The same for pages that are about to be touched, but it throws std::bad_alloc.
  void Require(std::span<const PageId> pages);

  // Commits and warms a page on a thread of its own.
  void Prepare(PageId page);

  // Releases these pages, and drops all that Prepare() has queued. Prepare() must not run
  // meanwhile.
  void Discard(std::span<const PageId> pages);

 private:
  struct Granule {
    int num_sheets = 0;
    bool is_warm = false;
  };

  template <typename Visit>
  void ForEachGranule(PageId page, Visit visit) const;
  bool CommitSlowly(PageId page);
  void Drop(int64_t granule);  // Requires `mutex_`.
  void Warm(PageId page);
  void Work(const std::stop_token& stop);

  const std::unique_ptr<AddressSpace> space_;
  std::byte* const data_;
  const int64_t granule_bytes_;
  const std::vector<SheetArray> arrays_;
  std::vector<std::atomic<bool>> is_committed_;  // [num_ids]
  std::atomic<int64_t> committed_bytes_ = 0;

  std::mutex mutex_;  // Guards `granules_`, and writes to the two atomics above.
  std::unordered_map<int64_t, Granule> granules_;

  std::mutex queue_mutex_;  // Guards the members below.
  std::condition_variable_any queue_changed_;
  std::vector<bool> was_queued_;  // For each page id, since the page was last discarded.
  std::vector<PageId> queue_;
  size_t num_taken_ = 0;
  bool is_working_ = false;
  std::jthread thread_;
};

}  // namespace kvrelay
