// The product of a large batch with quantised weights, which is bound by arithmetic.
//
// A block computes 128 rows by 256 outputs. The rows go through a ring of stages in shared memory.
// Each warp reads the weights of its own 32 outputs a step or two ahead, decodes them in registers,
// and multiplies them by all the rows. So a weight is decoded once for 128 rows, and is never
// written anywhere.
#include "kernels/cuda/product_splits.h"
#include "kernels/cuda/wide_tile.h"

namespace kvrelay::cuda {
namespace wide {
namespace {

// The blocks that run together cover up to this many tiles of rows, and as many tiles of outputs as
// it then takes. They move along the inputs side by side, so most of their reads hit the L2 cache.
constexpr int kBandTiles = 16;

constexpr int kNumStages = 5;
// Two stages are not being filled: the current one, and the last, which warpgroups may still read.
constexpr int kStagesAhead = kNumStages - 2;

constexpr int kSharedBytes = kNumStages * sizeof(Stage);
static_assert(kSharedBytes <= kMaxSharedBytes);

struct TransposingWork {
  Rows x;
  Rows out;  // May be `x`.
};

// A slice has its inputs in an order of its own, which a warpgroup cannot follow as it reads shared
// memory. This copies `x` to `out` in that order. A thread takes one step of one row, which is four
// chunks of four pairs.
__global__ void TransposePairs(TransposingWork work) {
  const Rows& x = work.x;
  const int64_t first = (int64_t{blockIdx.x} * kThreads + Thread()) * kBlockInputs;
  LetNextKernelStart();
  AwaitEarlierKernels();
  if (first >= x.num_rows * x.stride) return;
  using Pairs = Pack<uint32_t, 16>;
  const auto pairs = Load<Pairs>(x.row<uint16_t>(0) + first);
  Pairs transposed;
  KVRELAY_UNROLL
  for (int i = 0; i < 16; ++i) transposed.at[i] = pairs.at[i % 4 * 4 + i / 4];
  Store(transposed, work.out.row<uint16_t>(0) + first);
}

// `first_output` is the warp's.
template <typename Slices, typename Method>
__device__ void Accumulate(const SplitProduct& work, int split, int first_row, int first_output,
                           Sums& sums) {
  using Slice = typename Slices::Slice;
  // As many as there are registers for.
  constexpr int kStepsAhead = sizeof(Slice) > 32 ? 1 : kStageSteps;
  const int first_step = work.FirstStep(split), end_step = work.EndStep(split);
  const Slices weights[kWarpSlices] = {{work.product.weights, first_output},
                                       {work.product.weights, first_output + kBlockOutputs}};
  Slice slices[kStepsAhead][kWarpSlices];
  KVRELAY_UNROLL
  for (int i = 0; i < kStepsAhead * kWarpSlices; ++i) {
    slices[i / kWarpSlices][i % kWarpSlices] =
        weights[i % kWarpSlices].Read(first_step + i / kWarpSlices);
  }

  AwaitEarlierKernels();
  Stage* const stages = SharedMemory<Stage>();
  const InputFetcher<Method> inputs(work.product.x, first_row, end_step);
  KVRELAY_UNROLL
  for (int i = 0; i < kStagesAhead; ++i) inputs.Fetch(first_step + i * kStageSteps, stages[i]);

  Operand operands[kStageSteps][kWarpSlices];
  const auto next = [](int index) { return index + 1 < kNumStages ? index + 1 : 0; };
  int current = 0, vacant = kStagesAhead;
  KVRELAY_UNROLL_BY(1)
  for (int step = first_step; step < end_step; step += kStageSteps) {
    AwaitCopies<kStagesAhead - 1>();
    Method::PublishStage();
    inputs.Fetch(step + kStagesAhead * kStageSteps, stages[vacant]);
    KVRELAY_UNROLL
    for (int i = 0; i < kStageSteps; ++i) {
      KVRELAY_UNROLL
      for (int which = 0; which < kWarpSlices; ++which) {
        Slice& slice = slices[i % kStepsAhead][which];
        operands[i][which] = weights[which].RoundedOperandOf(slice);
        slice = weights[which].Read(step + i + kStepsAhead);
      }
      Method::Add(operands[i], stages[current], i, work.product.x.num_rows - first_row, sums);
    }
    current = next(current);
    vacant = next(vacant);
  }
  Method::Finish(sums);
  AwaitCopies<0>();
}

// In the end the stages' memory holds each warp's sums, half of the rows at a time, so that a lane
// can take one output of them all. The padding keeps the lanes that write together in different
// banks.
constexpr int kHalfRows = kRows / 2;
using HalfSums = float[kHalfRows][kWarpSize + 4];
static_assert(kWarpSlices * kBlockOutputs == kWarpSize);
static_assert(kThreads / kWarpSize * sizeof(HalfSums) <= kSharedBytes);

// Writes the lane's output for `num_rows` rows, which lie `stride` apart from `out` on. A batch of
// old values is loaded before any is stored, or each load would wait for a store.
template <typename T>
__device__ void WriteColumn(const HalfSums& sums, float bias, bool adds, T* out, int num_rows,
                            int64_t stride) {
  constexpr int kBatchRows = 32;
  KVRELAY_UNROLL_BY(1)
  for (int first = 0; first < num_rows; first += kBatchRows) {
    T old[kBatchRows];
    KVRELAY_UNROLL
    for (int i = 0; i < kBatchRows; ++i) {
      old[i] = adds && first + i < num_rows ? out[(first + i) * stride] : T{};
    }
    KVRELAY_UNROLL
    for (int i = 0; i < kBatchRows; ++i) {
      if (first + i >= num_rows) continue;
      StoreOne(static_cast<float>(old[i]) + (sums[first + i][Lane()] + bias),
               out + (first + i) * stride);
    }
  }
}

__device__ void WriteSums(const SplitProduct& work, int split, int first_row, int first_output,
                          const Sums& sums) {
  const ProductView& product = work.product;
  const bool is_whole = work.num_splits == 1, adds = is_whole && product.mode == WriteMode::kAdd;
  const Rows out = is_whole ? product.out : work.Partials(split);
  const int output = first_output + Lane();
  HalfSums& half = SharedMemory<HalfSums>()[Warp()];
  KVRELAY_UNROLL
  for (int first = 0; first < kRows; first += kHalfRows) {
    SyncBlock();
    KVRELAY_UNROLL
    for (int i = 0; i < kWarpSlices * kHalfRows / kGroupRows * 4; ++i) {
      const int slice = i / 4 % kWarpSlices, group = i / 4 / kWarpSlices;
      half[group * kGroupRows + SumRow(i % 4)][slice * kBlockOutputs + SumOutput(i % 4)] =
          sums[slice * kGroups + first / kGroupRows + group][i % 4];
    }
    SyncWarp();
    const int num_rows = Min(kHalfRows, out.num_rows - first_row - first);
    if (output < out.num_cols && num_rows > 0) {
      const float bias = is_whole && product.bias != nullptr ? product.bias[output] : 0;
      const auto write = [&](auto* row) {
        WriteColumn(half, bias, adds, row + output, num_rows, out.stride);
      };
      if (out.dtype == DType::kBF16) {
        write(out.row<__nv_bfloat16>(first_row + first));
      } else {
        write(out.row(first_row + first));
      }
    }
  }
}

struct WideWork {
  SplitProduct splits;
  int band_tiles;
};

// The grid's axes are the rows within a band, the outputs, and the bands with their splits.
template <typename Slices, typename Method>
__global__ void __launch_bounds__(kThreads, 1) MultiplyWide(WideWork work) {
  if constexpr (Method::kIsCompiled) {
    const int band = static_cast<int>(blockIdx.z) / work.splits.num_splits;
    const int split = static_cast<int>(blockIdx.z) % work.splits.num_splits;
    const int first_row = (band * work.band_tiles + static_cast<int>(blockIdx.x)) * kRows;
    const int first_output =
        static_cast<int>(blockIdx.y) * kOutputs + Warp() * kWarpSlices * kBlockOutputs;
    if (first_row >= work.splits.product.out.num_rows) return AwaitEarlierKernels();
    Sums sums = {};
    Accumulate<Slices, Method>(work.splits, split, first_row, first_output, sums);
    LetNextKernelStart();
    WriteSums(work.splits, split, first_row, first_output, sums);
  }
}

void LaunchTiles(const ProductView& product, bool uses_warpgroups, SumScratch scratch,
                 const Stream& stream) {
  const Rows& x = product.x;
  const auto row_tiles = static_cast<int>(BlocksFor(x.num_rows, kRows));
  const auto output_tiles = static_cast<int>(BlocksFor(product.out.num_cols, kOutputs));
  const auto num_bands = static_cast<int>(BlocksFor(row_tiles, kBandTiles));
  const int max_splits = scratch.num_processors / (row_tiles * output_tiles);
  const WideWork work{SplitProduct::Of(product, max_splits, kStageSteps, scratch.data),
                      static_cast<int>(BlocksFor(row_tiles, num_bands))};
  const dim3 grid(work.band_tiles, output_tiles, num_bands * work.splits.num_splits);
  WithQuantizedSlices(product.weights, [&]<typename Slices>(std::type_identity<Slices>) {
    LaunchEarly(
        uses_warpgroups ? MultiplyWide<Slices, ByWarpgroups> : MultiplyWide<Slices, ByWarps>,
        {grid, kThreads, kSharedBytes}, stream, work);
  });
  LaunchSplitSum(work.splits, stream);
}

}  // namespace
}  // namespace wide

void LaunchWideProduct(const ProductView& product, SumScratch scratch, const Stream& stream) {
  wide::LaunchTiles(product, /*uses_warpgroups=*/false, scratch, stream);
}

void LaunchWarpgroupsProduct(const ProductView& product, Rows reordered, SumScratch scratch,
                             const Stream& stream) {
  const Rows& x = product.x;
  LaunchEarly(wide::TransposePairs,
              {BlocksFor(x.num_rows * x.stride, wide::kThreads * kBlockInputs), wide::kThreads},
              stream, {x, reordered});
  ProductView of_reordered = product;
  of_reordered.x = reordered;
  wide::LaunchTiles(of_reordered, /*uses_warpgroups=*/true, scratch, stream);
}

}  // namespace kvrelay::cuda
