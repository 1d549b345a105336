// Weights as the left operand of the tensor cores, in whichever format they are stored.
//
// A slice is 16 outputs by 32 inputs, held in the registers of one warp. Lane 4 * g + t has the
// inputs from 8 * t on of the outputs 2 * g and 2 * g + 1. A product does not care in which order
// its terms come, so those inputs stand wherever the lane's fragments have theirs. The right
// operand is a group of eight rows, of which the lane has the same inputs of row g.
#pragma once

#include "kernels/cuda/elements.h"
#include "kernels/cuda/patch.h"
#include "kernels/cuda/product_launches.h"

namespace kvrelay::cuda {

inline constexpr int kGroupRows = 8;

__device__ inline int LaneInput() { return Lane() % 4 * kEight; }
// The row of its group and the output of its slice that a lane's sum number `i` belongs to.
__device__ inline int SumRow(int i) { return Lane() % 4 * 2 + i % 2; }
__device__ inline int SumOutput(int i) { return Lane() / 4 * 2 + i / 2; }

// A slice that is ready for any number of groups.
template <typename T, bool kIsScaled>
struct SliceOperand {
  uint32_t fragments[2][4];
  float scales[2];

  __device__ void AddProduct(const uint4& inputs, float (&sums)[4]) const {
    float dots[4] = {};
    MultiplyAdd<T>(fragments[0], {inputs.x, inputs.y}, kIsScaled ? dots : sums);
    MultiplyAdd<T>(fragments[1], {inputs.z, inputs.w}, kIsScaled ? dots : sums);
    KVRELAY_UNROLL
    for (int i = 0; kIsScaled && i < 4; ++i) sums[i] += scales[i / 2] * dots[i];
  }
};

// The classes below read the slices of the 16 outputs from `first_output` on. Step s is the slice
// of the inputs from 32 * s on. Past the last input or output, they repeat other weights.

// Rows of f16 or bf16, whose length is a multiple of eight.
template <typename T>
class DenseSlices {
 public:
  struct Slice {
    uint4 rows[2];
  };

  __device__ DenseSlices(const MatrixView& weights, int first_output)
      : last_input_(weights.num_cols - kEight) {
    KVRELAY_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int64_t output = Min(first_output + SumOutput(2 * i), weights.num_rows - 1);
      rows_[i] = reinterpret_cast<const T*>(weights.data) + output * weights.num_cols;
    }
  }

  __device__ Slice Read(int step) const {
    return {{LoadOnce(rows_[0] + InputOf(step)), LoadOnce(rows_[1] + InputOf(step))}};
  }

  // The four lanes of a pair of rows take a step each.
  template <int kSteps>
  __device__ void PrefetchSteps(int first) const {
    KVRELAY_UNROLL
    for (int step = 0; step < kSteps; step += 4) {
      Prefetch(rows_[0] + InputOf(first + step + Lane() % 4));
      Prefetch(rows_[1] + InputOf(first + step + Lane() % 4));
    }
  }

  __device__ static SliceOperand<T, false> OperandOf(const Slice& slice) {
    const uint4 &a = slice.rows[0], &b = slice.rows[1];
    return {{{a.x, b.x, a.y, b.y}, {a.z, b.z, a.w, b.w}}};
  }

 private:
  __device__ uint32_t InputOf(int step) const {
    return Min(step * kBlockInputs + LaneInput(), last_input_);
  }

  const T* rows_[2];
  int last_input_;
};

// kPlainInt4 or kPlainInt8. Their integers are multiplied as bf16, which holds them exactly.
template <Codes kCodes>
class PlainSlices {
 public:
  static constexpr bool kIsInt4 = kCodes == Codes::kInt4;
  static constexpr int kStepBytes = BlockEncoding{kCodes}.superblock_bytes();
  static constexpr int kScaleBytes = BlockEncoding{kCodes}.header_bytes();

  struct Slice {
    Pack<__half, 2> scales;
    uint2 quads[kIsInt4 ? 1 : 2];  // Each has four bytes of either output.
  };

  __device__ PlainSlices(const MatrixView& weights, int first_output)
      : last_offset_((weights.num_cols - 1) / kBlockInputs * kStepBytes),
        panel_(weights.data + int64_t{Min(first_output, weights.num_rows - 1) / kBlockOutputs} *
                                  (last_offset_ + kStepBytes)) {}

  __device__ Slice Read(int step) const {
    const uint32_t block = Min<uint32_t>(step * kStepBytes, last_offset_), output = SumOutput(0);
    const std::byte* const quads = panel_ + (block + kScaleBytes + output * kQuadInputs +
                                             Lane() % 4 * (kIsInt4 ? 1 : 2) * kQuadBytes);
    Slice slice{Load<Pack<__half, 2>>(panel_ + (block + 2 * output)), {LoadHalfOnce(quads)}};
    if constexpr (!kIsInt4) slice.quads[1] = LoadHalfOnce(quads + kQuadBytes);
    return slice;
  }

  template <int kSteps>
  __device__ void PrefetchSteps(int first) const {
    constexpr int kLaneBytes = 64;
    KVRELAY_UNROLL
    for (int done = 0; done < kSteps * kStepBytes; done += kWarpSize * kLaneBytes) {
      const int own = Min(done + Lane() * kLaneBytes, kSteps * kStepBytes - 1);
      Prefetch(panel_ + Min<uint32_t>(first * kStepBytes + own, last_offset_));
    }
  }

  __device__ static SliceOperand<__nv_bfloat16, true> OperandOf(const Slice& slice) {
    SliceOperand<__nv_bfloat16, true> operand;
    KVRELAY_UNROLL
    for (int output = 0; output < 2; ++output) {
      operand.scales[output] = static_cast<float>(slice.scales.at[output]);
      KVRELAY_UNROLL
      for (int quad = 0; quad < 2; ++quad) {
        const uint2& both = slice.quads[kIsInt4 ? 0 : quad];
        const uint32_t word = output == 0 ? both.x : both.y;
        const uint32_t bytes = kIsInt4 ? word >> 4 * quad & 0x0F0F0F0F : word ^ 0x80808080;
        operand.fragments[quad][output] = PairOf(bytes, 0);
        operand.fragments[quad][2 + output] = PairOf(bytes, 2);
      }
    }
    return operand;
  }

 private:
  // The integers of two neighbouring bytes, which hold them plus 8 or plus 128. A byte in the low
  // bits of a power of two is added to it, which is quicker than a conversion.
  __device__ static uint32_t PairOf(uint32_t bytes, uint32_t first) {
    if constexpr (kIsInt4) {
      constexpr uint32_t kOffsets = 0x43084308;  // 128 + 8, twice.
      const uint32_t pair = PermuteBytes(bytes, 0x43, 0x4140 + 0x0101 * first);
      return BitCast<uint32_t>(
          __hsub2(BitCast<__nv_bfloat162>(pair), BitCast<__nv_bfloat162>(kOffsets)));
    } else {
      const auto integer = [&](uint32_t index) {
        return BitCast<uint32_t>(BitCast<float>(PermuteBytes(bytes, 0x4B000000, 0x7440 + index)) -
                                 (0x1p23F + 128));
      };
      return PermuteBytes(integer(first), integer(first + 1), 0x7632);
    }
  }

  uint32_t last_offset_;  // Of the last step.
  const std::byte* panel_;
};

// Any other encoding. Each weight is decoded in registers, and rounded to bf16.
class DecodedSlices {
 public:
  using Dense = DenseSlices<__nv_bfloat16>;
  using Slice = Dense::Slice;

  __device__ DecodedSlices(const MatrixView& weights, int first_output)
      : weights_(weights),
        output_(Min(first_output, (weights.num_rows - 1) / kBlockOutputs * kBlockOutputs) +
                SumOutput(0)) {}

  __device__ Slice Read(int step) const {
    const Patch<2> patch(weights_, output_, Min(step, last_step()) * kBlockInputs + LaneInput());
    return {{Rounded(patch.Weights(0)), Rounded(patch.Weights(1))}};
  }

  // Headers are taken to be spread evenly among the blocks, which is near enough.
  template <int kSteps>
  __device__ void PrefetchSteps(int first) const {
    constexpr int kLaneBytes = 128;
    static_assert(kSteps * (CodeBytes(Codes::kInt8) + kLaneBytes) <= kWarpSize * kLaneBytes);
    const BlockEncoding& encoding = weights_.encoding;
    const int64_t panel_bytes = encoding.PanelBytes(last_step() + 1);
    const int step_bytes = encoding.superblock_bytes() / encoding.superblock_size;
    const int own = first * step_bytes + Min(Lane() * kLaneBytes, kSteps * step_bytes - 1);
    Prefetch(weights_.data + output_ / kBlockOutputs * panel_bytes +
             Min<int64_t>(own, panel_bytes - 1));
  }

  __device__ static auto OperandOf(const Slice& slice) { return Dense::OperandOf(slice); }

 private:
  __device__ int last_step() const { return (weights_.num_cols - 1) / kBlockInputs; }

  __device__ static uint4 Rounded(const Eight& weights) {
    const auto pair = [&](int i) {
      return RoundPair<__nv_bfloat16>(weights.at[2 * i], weights.at[2 * i + 1]);
    };
    return {pair(0), pair(1), pair(2), pair(3)};
  }

  MatrixView weights_;
  int output_;
};

// Decoding takes many registers, so kernels with those slices run fewer blocks at a time.
template <typename Slices>
constexpr int BlocksPerProcessor(int usual) {
  return std::is_same_v<Slices, DecodedSlices> ? 2 : usual;
}

// Both call `launch` with the std::type_identity of the class that reads `weights`, which must be
// HasSlices().
template <typename Launcher>
void WithQuantizedSlices(const MatrixView& weights, Launcher launch) {
  if (weights.encoding == kPlainInt4) {
    launch(std::type_identity<PlainSlices<Codes::kInt4>>());
  } else if (weights.encoding == kPlainInt8) {
    launch(std::type_identity<PlainSlices<Codes::kInt8>>());
  } else {
    launch(std::type_identity<DecodedSlices>());
  }
}

template <typename Launcher>
void WithSlices(const MatrixView& weights, Launcher launch) {
  if (weights.is_quantized) {
    WithQuantizedSlices(weights, launch);
  } else if (weights.dtype == DType::kF16) {
    launch(std::type_identity<DenseSlices<__half>>());
  } else {
    launch(std::type_identity<DenseSlices<__nv_bfloat16>>());
  }
}

}  // namespace kvrelay::cuda
