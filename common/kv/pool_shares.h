#pragma once

#include <cstdint>

#include "kernels/kv_store.h"

namespace kvrelay {

// What each thing in a pool counts as. The pool's size is in whole pages, which hold all layers. A
// model with a sliding window keeps each in two parts: a window page for the layers with the
// window, and a page for the others. So the pool divides a whole page into shares, and counts
// those.
struct PoolShares {
  static constexpr int kWholePage = 256;

  int window_page = 0;  // 0 for a model without a sliding window.
  int state = 0;        // A hybrid's recurrent state, in whole pages times kWholePage.

  // For a pool of `num_pages` whole pages.
  static PoolShares Of(const KvGeometry& geometry, int num_pages);

  int page() const { return kWholePage - window_page; }
  int attachment() const { return window_page + state; }  // No model has both.

  // How many of each kind would fill such a pool.
  int MaxPages(int num_pages) const { return Fill(num_pages, page()); }
  int MaxWindowPages(int num_pages) const { return Fill(num_pages, window_page); }
  int MaxAttachments(int num_pages) const { return Fill(num_pages, attachment()); }

 private:
  static int Fill(int64_t num_pages, int num_shares) {
    return num_shares == 0 ? 0 : static_cast<int>(num_pages * kWholePage / num_shares);
  }
};

}  // namespace kvrelay
