// The parts of product_wide.cu's tile: how its inputs reach shared memory, and how the tensor cores
// multiply them by decoded weights.
#pragma once

#include "kernels/cuda/weight_slices.h"

namespace kvrelay::cuda::wide {

inline constexpr int kThreads = 256;
inline constexpr int kRows = 128;
inline constexpr int kGroups = kRows / kGroupRows;
inline constexpr int kWarpSlices = 2;
inline constexpr int kOutputs = kThreads / kWarpSize * kWarpSlices * kBlockOutputs;
static_assert(kRows * kOutputs <= kSumsPerProcessor, "a processor runs one block at a time");

inline constexpr int kStageSteps = 2;
inline constexpr int kRowChunks = kStageSteps * kBlockInputs / kEight;

// The inputs of kStageSteps, in chunks of eight.
struct Stage {
  uint4 chunks[kRows][kRowChunks];
};

using Operand = SliceOperand<__nv_bfloat16, false>;
using Sums = float[kWarpSlices * kGroups][4];  // [slice][group]

// The two ways to multiply. Each says where in its row a stage keeps a chunk of eight inputs, which
// must be the same for every eighth row, and adds the product of one step of a stage to the sums.
// The sums of the rows from `num_rows` on are unspecified.

struct ByWarps {
  static constexpr bool kIsCompiled = true;

  // Neighbouring rows are read together, so they keep a step's inputs in different banks.
  __device__ static int Place(int row, int chunk) { return chunk ^ row % 2 * 4; }
  __device__ static void PublishStage() { SyncBlock(); }

  __device__ static void Add(const Operand (&operands)[kWarpSlices], const Stage& stage, int step,
                             int num_rows, Sums& sums) {
    const int row = Lane() / 4, place = Place(row, 4 * step + Lane() % 4);
    constexpr int kBatchGroups = 4;
    KVRELAY_UNROLL
    for (int first = 0; first < kGroups; first += kBatchGroups) {
      // Between them, the branch and the barrier also keep the compiler from loading the inputs of
      // later batches, which would take too many registers.
      if (first > 0 && first * kGroupRows >= num_rows) return;
      SyncWarp();
      KVRELAY_UNROLL
      for (int group = first; group < first + kBatchGroups; ++group) {
        const uint4 inputs = stage.chunks[group * kGroupRows + row][place];
        KVRELAY_UNROLL
        for (int slice = 0; slice < kWarpSlices; ++slice) {
          operands[slice].AddProduct(inputs, sums[slice * kGroups + group]);
        }
      }
    }
  }

  __device__ static void Finish(Sums& /*sums*/) {}
};

// On Hopper, a step's products run while the next step's weights are decoded. The inputs must have
// been through TransposePairs().
struct ByWarpgroups {
  static constexpr bool kIsCompiled = kCompiledFeatures.has_warpgroups;

  __device__ static int Place(int row, int chunk) { return chunk ^ row % 8; }
  __device__ static void PublishStage() { PublishToWarpgroups(); }

  // `operands` are in use until the next call has returned.
  __device__ static void Add(const Operand (&operands)[kWarpSlices], const Stage& stage, int step,
                             int /*num_rows*/, Sums& sums) {
    const SwizzledOperand inputs(&stage);
    BeginWarpgroupProducts(sums);
    KVRELAY_UNROLL
    for (int half = 0; half < 2; ++half) {
      KVRELAY_UNROLL
      for (int row = 0; row < kRows; row += kWarpgroupColumns) {
        const uint32_t offset = (row * kRowChunks + 4 * step + 2 * half) * sizeof(uint4);
        KVRELAY_UNROLL
        for (int slice = 0; slice < kWarpSlices; ++slice) {
          StartWarpgroupProduct<__nv_bfloat16, /*kRowsAreColumns=*/true>(
              operands[slice].fragments[half], inputs.After(offset), /*adds=*/true,
              &sums[slice * kGroups + row / kGroupRows]);
        }
      }
    }
    CommitWarpgroupProducts();
    AwaitWarpgroupProducts<1>(sums);
  }

  __device__ static void Finish(Sums& sums) { AwaitWarpgroupProducts<0>(sums); }
};

// Copies a tile's inputs to shared memory, a stage at a time.
template <typename Method>
class InputFetcher {
 public:
  __device__ InputFetcher(const Rows& x, int first_row, int end_step)
      : chunks_(static_cast<const uint4*>(x.data)),
        place_(Thread() / kRowChunks * kRowChunks +
               Method::Place(Thread() / kRowChunks, Thread() % kRowChunks)),
        end_step_(end_step) {
    KVRELAY_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      // A row that does not exist repeats the last that does.
      const int row = Min(first_row + (pass * kThreads + Thread()) / kRowChunks, x.num_rows - 1);
      rows_[pass] = row * (x.num_cols / kEight);
    }
  }

  // Steps past the end become zeros.
  __device__ void Fetch(int first_step, Stage& stage) const {
    const uint32_t chunk = 4 * first_step + Thread() % kRowChunks;
    const bool exists = chunk < 4 * end_step_;
    KVRELAY_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      CopyAsync(reinterpret_cast<uint4*>(&stage) + pass * kThreads + place_,
                chunks_ + (rows_[pass] + (exists ? chunk : 0)), exists);
    }
    CommitCopies();
  }

 private:
  static constexpr int kPasses = kRows * kRowChunks / kThreads;

  const uint4* chunks_;
  uint32_t rows_[kPasses];  // The first chunk of each.
  int place_;
  uint32_t end_step_;
};

}  // namespace kvrelay::cuda::wide
