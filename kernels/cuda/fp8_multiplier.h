#pragma once

#include "kernels/cuda/cublas_lt.h"
#include "kernels/cuda/product_launches.h"

namespace kvrelay::cuda {

// Multiplies by FP8 weights on the FP8 tensor cores. One kernel rounds the inputs to E4M3, cuBLASLt
// multiplies the codes, and another kernel applies the scales of both sides to the sums.
class Fp8Multiplier {
 public:
  static constexpr int kMinComputeCapability = 89;

  // Rounding the inputs costs accuracy, so the checkpoint must have asked for it. And a scale can
  // be applied after the sum only if it holds for a whole row of weights.
  static constexpr bool Takes(const MatrixView& weights) {
    return weights.is_fp8() && weights.allows_fp8_inputs && weights.fp8_scales.is_by_row();
  }

  // Throws std::runtime_error if cuBLASLt cannot be loaded.
  Fp8Multiplier(const Stream& stream, const Memory& workspace)
      : stream_(stream), library_(stream, workspace) {}

  // Reserve() allocates enough for products with all the weights that were passed to Note().
  void Note(const MatrixView& weights);
  void Reserve(int num_rows);

  // Returns false, and queues nothing, if cuBLASLt has no algorithm for the product.
  bool Multiply(const ProductView& product, SumScratch scratch);

 private:
  const Stream& stream_;
  CublasLt library_;
  int64_t max_depth_ = 0;
  Scratch codes_{stream_};
  Scratch scales_{stream_};
};

}  // namespace kvrelay::cuda
