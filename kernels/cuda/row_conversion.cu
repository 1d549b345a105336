#include "kernels/cuda/row_conversion.h"

#include "kernels/cuda/elements.h"

namespace kvrelay::cuda {
namespace {

constexpr int kThreads = 128;

struct RowConversion {
  Rows x;
  Rows out;
};

// A block for each row.
__global__ void ConvertEachRow(RowConversion work) {
  const int64_t row = blockIdx.x;
  for (int column = Thread() * kEight; column < work.x.num_cols; column += kThreads * kEight) {
    const int count = work.x.num_cols - column;
    const Eight eight = LoadEight(work.x.data, work.x.dtype, row * work.x.stride + column, count);
    StoreEight(eight, work.out.data, work.out.dtype, row * work.out.stride + column, count);
  }
}

}  // namespace

void LaunchRowConversion(Rows x, Rows out, const Stream& stream) {
  Launch(ConvertEachRow, {dim3(x.num_rows), kThreads}, stream, {x, out});
}

}  // namespace kvrelay::cuda
