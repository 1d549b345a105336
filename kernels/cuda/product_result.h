#pragma once

#include "kernels/cuda/elements.h"
#include "kernels/cuda/product_launches.h"

namespace kvrelay::cuda {

// Finishes one element of a product, given its sum over all inputs.
__device__ inline void WriteResult(const ProductView& product, int row, int col, float sum) {
  if (product.bias != nullptr) sum += product.bias[col];
  if (product.mode == WriteMode::kAdd) sum += LoadOne(product.out, row, col);
  StoreOne(sum, product.out, row, col);
}

}  // namespace kvrelay::cuda
