#include <algorithm>
#include <bit>
#include <cstdint>
#include <utility>

#include "common/base/check.h"
#include "common/base/status.h"
#include "common/base/units.h"
#include "common/kv/page_allocator.h"

namespace kvrelay {
namespace {

// A prefix hit may lie in this many extents, so that it leaves others to move to.
constexpr int kMaxMatchedExtents = 3;

// Each batch slot gets extents for a running sequence, an importing one and two idle ones.
constexpr int kExtentsPerBatchSlot = 4;

// Each id costs about 60 bytes of records, whether or not it is used.
constexpr int64_t kMaxIds = 1 << 23;

// The ids are divided into extents, each as long as the longest sequence. There are far more ids
// than pages: an id is only an address, and costs no KV memory until it is used. Only a table that
// outgrows an extent, as an import of many sessions may, has gaps between its ids.
class ContiguousAllocator final : public PageAllocator {
 public:
  explicit ContiguousAllocator(const PoolLayout& layout)
      : PageAllocator(layout.num_extents * layout.extent_pages),
        extent_pages_(layout.extent_pages),
        extents_(layout.num_extents) {}

  PageId Allocate(PageId wanted) override {
    PageId page = wanted % num_ids();
    while (!IsFree(page)) page = (page + 1) % num_ids();
    set_free(page, false);
    ++ExtentOf(page).num_held;
    ++ExtentOf(page).num_occupied;
    OnCommitted(page);
    return page;
  }

  void OnHeld(PageId page) override { ++ExtentOf(page).num_held; }

  void OnReleased(PageId page) override {
    --ExtentOf(page).num_held;
    ExtentOf(page).last_release = ++num_releases_;
  }

  void Free(PageId page) override {
    set_free(page, true);
    --ExtentOf(page).num_occupied;
  }

  // The leading pages stay if they have an extent to themselves, so a move that ran out of memory
  // goes on from where it stopped.
  std::optional<int> FirstPageToMove(std::span<const PageId> pages,
                                     bool must_copy_last) const override {
    if (pages.empty() || pages.front() % extent_pages_ != 0) return 0;
    int num_leading = 1;
    while (num_leading < std::ssize(pages) && pages[num_leading] == pages.front() + num_leading) {
      ++num_leading;
    }
    if (extents_[pages.front() / extent_pages_].num_occupied != num_leading) return 0;
    if (num_leading < std::ssize(pages)) return num_leading;
    return must_copy_last ? std::optional(0) : std::nullopt;
  }

  // Empty extents come first, and of those the one used last, which may still have its memory.
  // Otherwise it is the extent whose cached pages are the oldest.
  std::optional<Vacancy> FindVacancy() const override {
    const auto cost = [](const Extent& extent) {
      return std::pair(extent.num_held > 0,
                       extent.num_occupied == 0 ? -extent.last_release : extent.last_release);
    };
    const auto best = std::ranges::min_element(extents_, {}, cost);
    if (best->num_held > 0) return std::nullopt;
    return Vacancy{static_cast<PageId>(best - extents_.begin()) * extent_pages_,
                   best->num_occupied};
  }

  bool can_grow_while_shared() const override { return false; }
  int max_matched_runs() const override { return kMaxMatchedExtents; }

  std::vector<PageId> Upcoming(int count, PageId wanted) const override {
    std::vector<PageId> pages;
    for (int i = 0; std::ssize(pages) < count && i < num_ids(); ++i) {
      const PageId page = (wanted + i) % num_ids();
      if (IsFree(page)) pages.push_back(page);
    }
    return pages;
  }

  std::optional<PageId> NextAfter(PageId last) const override {
    if ((last + 1) % extent_pages_ == 0) return std::nullopt;
    return last + 1;
  }

  // The page after this one counts too, because it may be committed ahead of time.
  void OnCommitted(PageId page) override {
    int& num_touched = ExtentOf(page).num_touched;
    num_touched = std::clamp(page % extent_pages_ + 2, num_touched, extent_pages_);
  }

  std::vector<PageId> CollectFree() override {
    std::vector<PageId> pages;
    for (PageId first = 0; first < num_ids(); first += extent_pages_) {
      Extent& extent = ExtentOf(first);
      for (PageId page = first; page < first + extent.num_touched; ++page) {
        if (IsFree(page)) pages.push_back(page);
      }
      if (extent.num_occupied == 0) extent.num_touched = 0;
    }
    return pages;
  }

  void CheckInvariants(absl::FunctionRef<bool(PageId)> is_held) const override {
    for (PageId page = 0; const Extent& extent : extents_) {
      int num_held = 0, num_occupied = 0;
      for (const PageId end = page + extent_pages_; page < end; ++page) {
        num_held += is_held(page);
        num_occupied += !IsFree(page);
      }
      KVRELAY_CHECK(extent.num_held == num_held && extent.num_occupied == num_occupied);
    }
  }

 private:
  struct Extent {
    int num_held = 0;
    int num_occupied = 0;  // held or cached
    int num_touched = 0;   // only this many leading pages can have memory
    int64_t last_release = 0;
  };

  Extent& ExtentOf(PageId page) { return extents_[page / extent_pages_]; }

  const int extent_pages_;
  std::vector<Extent> extents_;
  int64_t num_releases_ = 0;
};

}  // namespace

std::unique_ptr<PageAllocator> CreateContiguousAllocator(const PoolLayout& layout) {
  return std::make_unique<ContiguousAllocator>(layout);
}

absl::StatusOr<PoolLayout> ContiguousLayout(int num_pages, int page_size, int max_context,
                                            int max_batch, bool is_by_layer) {
  const auto longest = std::min<uint32_t>(num_pages, CeilDiv(max_context, page_size));
  const auto extent_pages = static_cast<int>(std::bit_ceil(longest));
  // An import may fill the pool, and a prefix hit needs one extent more than it lies in.
  const auto num_spare =
      static_cast<int>(CeilDiv(num_pages, extent_pages)) + kMaxMatchedExtents + 1;
  const int num_extents = kExtentsPerBatchSlot * max_batch + num_spare;
  const int64_t num_ids = int64_t{num_extents} * extent_pages;
  if (num_ids <= kMaxIds) return PoolLayout{num_extents, extent_pages, is_by_layer};
  return InvalidArgument("--kv-layout: ", num_extents, " slots of ", extent_pages,
                         " pages are more than the ", kMaxIds,
                         " pages that can have addresses; lower --max-context or --max-batch, or "
                         "raise --page-size");
}

}  // namespace kvrelay
