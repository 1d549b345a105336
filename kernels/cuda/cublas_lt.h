#pragma once

#include <map>
#include <memory>
#include <tuple>

#include "kernels/cuda/runtime.h"

struct cublasLtContext;

namespace kvrelay::cuda {

// Products of E4M3 matrices on one stream, without scales and summed in f32. That much works on
// every GPU with FP8 and in every version of the library, unlike its scales for rows and blocks.
// Failures throw std::runtime_error, and so does a missing library.
class CublasLt {
 public:
  // `num_outputs` and `depth` are multiples of 16.
  struct Shape {
    int num_rows;
    int num_outputs;
    int depth;

    bool operator<(const Shape& other) const {
      return std::tie(num_rows, num_outputs, depth) <
             std::tie(other.num_rows, other.num_outputs, other.depth);
    }
  };

  // Of every operand's address.
  static constexpr int kAlignment = 256;

  // Other work on the same stream may use `workspace` too.
  CublasLt(const Stream& stream, const Memory& workspace);
  CublasLt(const CublasLt&) = delete;
  CublasLt& operator=(const CublasLt&) = delete;
  ~CublasLt();

  // Whether the library has an algorithm for the shape. It is asked only once.
  bool Supports(const Shape& shape);

  // out = x · weightsᵀ, for a shape that it Supports(). `x` is [num_rows, depth], `weights`
  // [num_outputs, depth] and `out` [num_rows, num_outputs], all without gaps. A graph may hold
  // this.
  void Multiply(const Shape& shape, const std::byte* x, const std::byte* weights, float* out) const;

 private:
  struct Algorithm;

  const Stream& stream_;
  const Memory& workspace_;
  cublasLtContext* handle_ = nullptr;
  std::map<Shape, std::unique_ptr<Algorithm>> algorithms_;  // Null where there is none.
};

}  // namespace kvrelay::cuda
