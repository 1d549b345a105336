// A product with fewer tiles than the device runs blocks also divides its inputs among blocks. Each
// such *split* leaves its sums in scratch memory, and a second kernel adds them up.
#pragma once

#include <algorithm>

#include "kernels/cuda/product_launches.h"

namespace kvrelay::cuda {

struct SplitProduct {
  // The splits are whole multiples of `stage_steps`, and no more than `max_splits` unless that is
  // 0.
  static SplitProduct Of(const ProductView& product, int max_splits, int stage_steps,
                         float* scratch) {
    const int num_steps = product.x.num_cols / kBlockInputs;
    const int64_t split_steps = RoundUp(DivideUp(num_steps, std::max(1, max_splits)), stage_steps);
    return {product, static_cast<int>(split_steps),
            static_cast<int>(DivideUp(num_steps, split_steps)), scratch};
  }

  constexpr int FirstStep(int split) const { return split * split_steps; }
  constexpr int EndStep(int split) const {
    return split + 1 < num_splits ? FirstStep(split + 1) : product.x.num_cols / kBlockInputs;
  }

  constexpr Rows Partials(int split) const {
    const Rows& out = product.out;
    return {partials + split * out.num_rows * out.num_cols, out.num_rows, out.num_cols,
            out.num_cols};
  }

  ProductView product;
  int split_steps;
  int num_splits;
  float* partials;  // [split][row][output], if there are several splits.
};

// Finishes the product, if it has several splits.
void LaunchSplitSum(const SplitProduct& work, const Stream& stream);

}  // namespace kvrelay::cuda
