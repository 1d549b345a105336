#pragma once

#include "kernels/cuda/runtime.h"
#include "kernels/views.h"

struct cublasContext;

namespace kvrelay::cuda {

// Matrix products on one stream. The library is loaded by the first of these, since merely linking
// it would cost every worker, on a GPU or not, time and memory.
class Cublas {
 public:
  explicit Cublas(const Stream& stream);
  Cublas(const Cublas&) = delete;
  Cublas& operator=(const Cublas&) = delete;
  ~Cublas();

  // out = x · weightsᵀ, plus its old value if `adds`, summed in f32. `x` is [out.num_rows, depth]
  // and `weights` [out.num_cols, depth], both dense and of `dtype`.
  void Multiply(const void* x, const void* weights, DType dtype, int depth, bool adds,
                Rows out) const;

 private:
  const Stream& stream_;
  DeviceMemory workspace_;
  cublasContext* handle_ = nullptr;
};

}  // namespace kvrelay::cuda
