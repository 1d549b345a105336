// The product of a batch with quantised weights.
#include <algorithm>

#include "kernels/cuda/product_tile.h"

namespace kvrelay::cuda {
namespace {

constexpr int kSumThreads = 256;

struct TiledWork {
  ProductView product;
  int split_steps;
  int num_splits;
  float* partials;  // [split][row][output], if there are several splits.

  __device__ float& Partial(int split, int row, int output) const {
    return partials[(split * product.out.num_rows + row) * product.out.num_cols + output];
  }
};

// The grid's axes are the rows, so that blocks with the same weights run together, the outputs and
// the splits.
template <typename Slices, int kRows>
__global__ void __launch_bounds__(kTileThreads,
                                  BlocksPerProcessor<Slices>(kTiledBlocksPerProcessor))
    MultiplyTiles(TiledWork work) {
  const ProductView& product = work.product;
  const int first_row = static_cast<int>(blockIdx.x) * kTileRows;
  const int split = static_cast<int>(blockIdx.z), first_step = split * work.split_steps;
  MultiplyTile<Slices, kRows>(
      {product.x, product.weights, Min(kTileRows, product.x.num_rows - first_row),
       static_cast<int>(blockIdx.y) * kTileOutputs, first_step,
       Min(first_step + work.split_steps, product.x.num_cols / kBlockInputs)},
      [&](int row) { return first_row + row; },
      [&](int row, int output, float sum) {
        if (work.num_splits == 1) return product.Write(first_row + row, output, sum);
        work.Partial(split, first_row + row, output) = sum;
      });
}

__global__ void SumSplits(TiledWork work) {
  const int row = static_cast<int>(blockIdx.x);
  const int output = static_cast<int>(blockIdx.y) * kSumThreads + Thread();
  LetNextKernelStart();
  AwaitEarlierKernels();
  if (output >= work.product.out.num_cols) return;
  float sum = 0;
  KVRELAY_UNROLL_BY(4)
  for (int split = 0; split < work.num_splits; ++split) sum += work.Partial(split, row, output);
  work.product.Write(row, output, sum);
}

}  // namespace

void LaunchTiledProduct(const ProductView& product, int num_blocks, float* scratch,
                        const Stream& stream) {
  const Rows& out = product.out;
  dim3 grid(BlocksFor(out.num_rows, kTileRows), BlocksFor(out.num_cols, kTileOutputs));
  const int num_steps = product.x.num_cols / kBlockInputs;
  const int max_splits = std::max(1, num_blocks / static_cast<int>(grid.x * grid.y));
  const auto split_steps = static_cast<int>(RoundUp(DivideUp(num_steps, max_splits), kStageSteps));
  grid.z = BlocksFor(num_steps, split_steps);
  const TiledWork work{product, split_steps, static_cast<int>(grid.z), scratch};
  WithQuantizedSlices(product.weights, [&]<typename Slices>(std::type_identity<Slices>) {
    WithTileRows(out.num_rows, [&](auto rows) {
      LaunchEarly(MultiplyTiles<Slices, rows()>, {grid, kTileThreads, kTileSharedBytes}, stream,
                  work);
    });
  });
  if (work.num_splits == 1) return;
  LaunchEarly(SumSplits, {dim3(out.num_rows, BlocksFor(out.num_cols, kSumThreads)), kSumThreads},
              stream, work);
}

}  // namespace kvrelay::cuda
