#pragma once

#include <optional>

#include "kernels/cuda/cublas.h"
#include "kernels/cuda/cuda_backend.h"
#include "kernels/cuda/cuda_matrix.h"
#include "kernels/cuda/devices.h"
#include "kernels/cuda/fp8_multiplier.h"
#include "kernels/cuda/product_launches.h"

namespace kvrelay::cuda {

// Runs matrix products, and owns their scratch memory. Unless a product can read its input
// directly, some kernel must first write that to Inputs(), in the form that the weights need.
class MatMulRunner {
 public:
  // `warn` may be null.
  MatMulRunner(const Stream& stream, Uploader& uploader, const DeviceInfo& device, CudaWarner warn)
      : stream_(stream), uploader_(uploader), device_(device), warn_(warn), cublas_(stream) {}

  // Forgets the weights of the start-up check, and frees their scratch memory. That check is fatal,
  // so it leaves out two ways to multiply that a worker can do without: Hopper's warpgroups and
  // cuBLASLt's FP8. From now on, Note() checks each when it first sees weights that could use it.
  void EndStartUpCheck();

  // Reserve() allocates enough for products with all the weights that were passed to Note().
  void Note(const MatrixView& weights);
  void Reserve(int num_rows);

  // Whether op.x already has the type, the padding and the alignment of Inputs().
  static bool CanReadDirectly(const MatMulOp& op);

  // The columns past those of op.x are padding, which must be filled with zeros.
  Rows Inputs(const MatMulOp& op);

  // `x` is Inputs(), which this may overwrite, or else op.x, which it leaves as it is.
  void Multiply(const MatMulOp& op, Rows x);

 private:
  void TryWarpgroups(const BlockEncoding& encoding);
  void TryFp8();
  void MultiplyQuantized(const ProductView& product, Rows spare_inputs);

  const Stream& stream_;
  Uploader& uploader_;
  const DeviceInfo& device_;
  const CudaWarner warn_;
  Cublas cublas_;

  bool should_try_warpgroups_ = false;
  bool should_try_fp8_ = false;
  bool uses_warpgroups_ = false;
  std::optional<Fp8Multiplier> fp8_;  // Only if it has passed its check.

  int64_t max_input_bytes_ = 0;  // of a row
  bool has_quantized_weights_ = false;
  Scratch inputs_{stream_};
  Scratch sums_{stream_};
};

}  // namespace kvrelay::cuda
