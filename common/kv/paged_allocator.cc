#include <algorithm>

#include "common/base/check.h"
#include "common/kv/page_allocator.h"

namespace kvrelay {
namespace {

// The free pages are on a stack, so that memory which has been touched is used again first.
class PagedAllocator final : public PageAllocator {
 public:
  PagedAllocator(int num_pages, bool highest_first)
      : PageAllocator(num_pages), highest_first_(highest_first) {
    free_.reserve(num_pages);
    CollectFree();
  }

  PageId Allocate(PageId /*wanted*/) override {
    const PageId page = free_.back();
    free_.pop_back();
    set_free(page, false);
    return page;
  }

  void Free(PageId page) override {
    free_.push_back(page);
    set_free(page, true);
  }

  std::vector<PageId> Upcoming(int count, PageId /*wanted*/) const override {
    const std::span<const PageId> pages = NextForAnyone(count);
    return {pages.begin(), pages.end()};
  }

  std::span<const PageId> NextForAnyone(int count) const override {
    return std::span(free_).last(std::min<size_t>(count, free_.size()));
  }

  // No free page has memory after this, so the stack is sorted, which keeps pages in use together.
  std::vector<PageId> CollectFree() override {
    std::vector<PageId> pages;
    for (PageId page = 0; page < num_ids(); ++page) {
      if (IsFree(page)) pages.push_back(page);
    }
    free_.assign(pages.begin(), pages.end());
    if (!highest_first_) std::ranges::reverse(free_);
    return pages;
  }

  void CheckInvariants(absl::FunctionRef<bool(PageId)> /*is_held*/) const override {
    std::vector<int> num_listings(num_ids());
    for (const PageId page : free_) ++num_listings[page];
    for (PageId page = 0; page < num_ids(); ++page) {
      KVRELAY_CHECK(num_listings[page] == (IsFree(page) ? 1 : 0));
    }
  }

 private:
  const bool highest_first_;
  std::vector<PageId> free_;
};

}  // namespace

std::unique_ptr<PageAllocator> CreatePagedAllocator(int num_pages, bool highest_first) {
  return std::make_unique<PagedAllocator>(num_pages, highest_first);
}

}  // namespace kvrelay
