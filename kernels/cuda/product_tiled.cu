// The product of one tile of rows with quantised weights, and the sum of a product's splits.
#include "kernels/cuda/product_result.h"
#include "kernels/cuda/product_splits.h"
#include "kernels/cuda/product_tile.h"

namespace kvrelay::cuda {
namespace {

constexpr int kSumThreads = 256;
constexpr int kTiledBlocksPerProcessor = 3;
static_assert(kTiledBlocksPerProcessor * kTileRows * kTileOutputs <= kSumsPerProcessor);

// The grid's axes are the outputs and the splits.
template <typename Slices, int kRows>
__global__ void __launch_bounds__(kTileThreads,
                                  BlocksPerProcessor<Slices>(kTiledBlocksPerProcessor))
    MultiplyTiles(SplitProduct work) {
  const ProductView& product = work.product;
  const int split = static_cast<int>(blockIdx.y);
  MultiplyTile<Slices, kRows>(
      {product.x, product.weights, product.x.num_rows, static_cast<int>(blockIdx.x) * kTileOutputs,
       work.FirstStep(split), work.EndStep(split)},
      [](int row) { return row; },
      [&](int row, int output, float sum) {
        if (work.num_splits == 1) return WriteResult(product, row, output, sum);
        work.Partials(split).row(row)[output] = sum;
      });
}

__global__ void SumSplits(SplitProduct work) {
  const int row = static_cast<int>(blockIdx.x);
  const int output = static_cast<int>(blockIdx.y) * kSumThreads + Thread();
  LetNextKernelStart();
  AwaitEarlierKernels();
  if (output >= work.product.out.num_cols) return;
  float sum = 0;
  KVRELAY_UNROLL_BY(4)
  for (int split = 0; split < work.num_splits; ++split) {
    sum += work.Partials(split).row(row)[output];
  }
  WriteResult(work.product, row, output, sum);
}

}  // namespace

void LaunchSplitSum(const SplitProduct& work, const Stream& stream) {
  if (work.num_splits == 1) return;
  const Rows& out = work.product.out;
  LaunchEarly(SumSplits, {dim3(out.num_rows, BlocksFor(out.num_cols, kSumThreads)), kSumThreads},
              stream, work);
}

void LaunchTiledProduct(const ProductView& product, SumScratch scratch, const Stream& stream) {
  const auto num_tiles = static_cast<int>(BlocksFor(product.out.num_cols, kTileOutputs));
  const int num_blocks = kTiledBlocksPerProcessor * scratch.num_processors;
  const auto work = SplitProduct::Of(product, num_blocks / num_tiles, kStageSteps, scratch.data);
  WithQuantizedSlices(product.weights, [&]<typename Slices>(std::type_identity<Slices>) {
    WithTileRows(product.out.num_rows, [&](auto rows) {
      LaunchEarly(MultiplyTiles<Slices, rows()>,
                  {dim3(num_tiles, work.num_splits), kTileThreads, kTileSharedBytes}, stream, work);
    });
  });
  LaunchSplitSum(work, stream);
}

}  // namespace kvrelay::cuda
