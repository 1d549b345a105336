// The product for the rows of a small decode step.
#include "kernels/cuda/product_result.h"
#include "kernels/cuda/product_stream.h"

namespace kvrelay::cuda {
namespace {

template <typename Slices, int kGroups>
__global__ void __launch_bounds__(kStreamThreads, kStreamBlocksPerProcessor<Slices, kGroups>)
    MultiplyStreamed(ProductView product) {
  MultiplyStream<Slices, kGroups>(
      product.x, product.weights, product.x.num_rows, [](int row) { return row; },
      [&](int row, int output, float sum) { WriteResult(product, row, output, sum); });
}

}  // namespace

void LaunchStreamedProduct(const ProductView& product, const Stream& stream) {
  WithSlices(product.weights, [&]<typename Slices>(std::type_identity<Slices>) {
    LaunchEarly(
        product.x.num_rows <= kGroupRows ? MultiplyStreamed<Slices, 1>
                                         : MultiplyStreamed<Slices, kMaxStreamedRows / kGroupRows>,
        {BlocksFor(product.out.num_cols, kBlockOutputs), kStreamThreads, kStreamSharedBytes},
        stream, product);
  });
}

}  // namespace kvrelay::cuda
