#pragma once

#include <span>

#include "kernels/kv_store.h"

namespace kvrelay {

// Where the KV of one sequence lies. It owns nothing.
struct PageLists {
  std::span<const PageId> pages;
  std::span<const PageId> window_pages = {};  // Empty for a model without a sliding window.

  KvSlots Slots(const KvGeometry& geometry, int layer, int first, int count) const {
    if (!geometry.window.Contains(layer)) return {pages, layer, first, count};
    // A store looks ahead in the list, where another thread may be allocating window pages.
    const int num_pages = (first + count + geometry.page_size - 1) / geometry.page_size;
    return {window_pages.first(num_pages), layer, first, count};
  }
};

}  // namespace kvrelay
