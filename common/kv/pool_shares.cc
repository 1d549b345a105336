#include "common/kv/pool_shares.h"

#include <algorithm>

#include "common/base/units.h"

namespace kvrelay {
namespace {

// Each page id costs about 80 bytes of records. If all layers have a window, a page has no KV, and
// counts as a few shares only so that there are not too many ids.
constexpr int64_t kMaxCheapIds = 1 << 18;
constexpr int64_t kMinPageShares = 2;

}  // namespace

PoolShares PoolShares::Of(const KvGeometry& geometry, int num_pages) {
  if (geometry.window.size == 0) return {.state = geometry.PagesPerState() * kWholePage};
  // A page's shares are rounded up, and a window page's down. A pool has about one window page for
  // each page at most, and so stays within its size.
  const int64_t page_bytes = geometry.PageBytes() - geometry.WindowPageBytes();
  const int64_t least = std::clamp<int64_t>(CeilDiv(int64_t{num_pages} * kWholePage, kMaxCheapIds),
                                            kMinPageShares, kWholePage / 2);
  const int64_t page = std::clamp<int64_t>(CeilDiv(page_bytes * kWholePage, geometry.PageBytes()),
                                           least, kWholePage - 1);
  return {.window_page = static_cast<int>(kWholePage - page)};
}

}  // namespace kvrelay
