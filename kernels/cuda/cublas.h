#pragma once

#include <string>

#include "kernels/cuda/launches.h"

struct cublasContext;

namespace kvrelay::cuda {

// Matrix products on one stream.
class Cublas {
 public:
  // Such as "13.1.0".
  static std::string Version();

  explicit Cublas(const Stream& stream);
  Cublas(const Cublas&) = delete;
  Cublas& operator=(const Cublas&) = delete;
  ~Cublas();

  // out = x · weightsᵀ, plus its old value if `adds`, summed in f32. `x` is [out.num_rows, depth]
  // and `weights` [out.num_cols, depth], of one type. `out` is of that type or f32.
  void Multiply(Rows x, Rows weights, int depth, bool adds, Rows out) const;

  const Memory& workspace() const { return workspace_; }

 private:
  const Stream& stream_;
  const Memory workspace_;
  cublasContext* handle_ = nullptr;
};

}  // namespace kvrelay::cuda
