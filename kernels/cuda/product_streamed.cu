// The product for a few rows. A block takes 16 outputs, and its warps take turns at the inputs.
// Weights go from memory straight to registers, and the first of them are on their way while the
// kernels that compute the inputs still run.
#include "kernels/cuda/weight_slices.h"

namespace kvrelay::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;

// Blocks of the dense kernel for one group need the fewest registers.
template <typename Slices, int kGroups>
constexpr int kBlocksPerProcessor = (sizeof(typename Slices::Slice) > 24 ? 5 : 4) - kGroups;

template <typename Slices, int kGroups>
__global__ void __launch_bounds__(kThreads, kBlocksPerProcessor<Slices, kGroups>)
    MultiplyStreamed(ProductView product) {
  using Slice = typename Slices::Slice;
  constexpr int kTurnSteps = sizeof(Slice) > 16 ? 4 : 8, kRoundSteps = kWarps * kTurnSteps;
  const int first_output = static_cast<int>(blockIdx.x) * kBlockOutputs;
  const int num_steps = product.x.num_cols / kBlockInputs;
  const Slices weights(product.weights, first_output);

  Slice slices[kTurnSteps];
  const auto read = [&](int first) {
    KVRELAY_UNROLL
    for (int i = 0; i < kTurnSteps; ++i) slices[i] = weights.Read(first + i);
  };
  read(Warp() * kTurnSteps);
  if (kRoundSteps < num_steps) {
    weights.template PrefetchSteps<kTurnSteps>(kRoundSteps + Warp() * kTurnSteps);
  }
  AwaitEarlierKernels();

  const uint4* inputs[kGroups];  // A row that does not exist repeats the last that does.
  KVRELAY_UNROLL
  for (int group = 0; group < kGroups; ++group) {
    const int row = Min(group * kGroupRows + Lane() / 4, product.x.num_rows - 1);
    inputs[group] = reinterpret_cast<const uint4*>(product.x.row<uint16_t>(row) + LaneInput());
  }
  float sums[kGroups][4] = {};
  for (int first = Warp() * kTurnSteps; first < num_steps; first += kRoundSteps) {
    // Any sooner, and the next product would read ahead while the memory is still busy.
    if (first + kRoundSteps >= num_steps) LetNextKernelStart();
    KVRELAY_UNROLL
    for (int i = 0; i < kTurnSteps; ++i) {
      const auto operand = Slices::OperandOf(slices[i]);
      const int word = (first + i) * (kBlockInputs / kEight);
      KVRELAY_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        operand.AddProduct(first + i < num_steps ? inputs[group][word] : uint4{}, sums[group]);
      }
    }
    if (first + kRoundSteps < num_steps) read(first + kRoundSteps);
  }
  LetNextKernelStart();

  auto* const partials = SharedMemory<float[kGroups * kGroupRows][kBlockOutputs]>();  // [kWarps]
  KVRELAY_UNROLL
  for (int i = 0; i < 4 * kGroups; ++i) {
    partials[Warp()][i / 4 * kGroupRows + SumRow(i % 4)][SumOutput(i % 4)] = sums[i / 4][i % 4];
  }
  SyncBlock();
  static_assert(kMaxStreamedRows * kBlockOutputs <= kThreads);
  const int row = Thread() / kBlockOutputs, output = Thread() % kBlockOutputs;
  if (row >= product.out.num_rows || first_output + output >= product.out.num_cols) return;
  float sum = 0;
  for (int warp = 0; warp < kWarps; ++warp) sum += partials[warp][row][output];
  product.Write(row, first_output + output, sum);
}

}  // namespace

void LaunchStreamedProduct(const ProductView& product, const Stream& stream) {
  WithSlices(product.weights, [&]<typename Slices>(std::type_identity<Slices>) {
    LaunchEarly(product.x.num_rows <= kGroupRows
                    ? MultiplyStreamed<Slices, 1>
                    : MultiplyStreamed<Slices, kMaxStreamedRows / kGroupRows>,
                {BlocksFor(product.out.num_cols, kBlockOutputs), kThreads,
                 sizeof(float[kWarps][kMaxStreamedRows][kBlockOutputs])},
                stream, product);
  });
}

}  // namespace kvrelay::cuda
