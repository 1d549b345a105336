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

// The operand of a lane's weights for its two outputs, rounded to bf16.
__device__ inline SliceOperand<__nv_bfloat16, false> RoundedOperand(const Eight& first,
                                                                    const Eight& second) {
  SliceOperand<__nv_bfloat16, false> operand;
  KVRELAY_UNROLL
  for (int i = 0; i < kEight; ++i) {
    const Eight& own = i % 2 == 0 ? first : second;
    operand.fragments[i / 4][i % 4] = RoundPair<__nv_bfloat16>(own.at[i / 2 * 2], own.at[i | 1]);
  }
  return operand;
}

// The classes below read the slices of the 16 outputs from `first_output` on. Step s is the slice
// of the inputs from 32 * s on. Past the last input or output, they repeat other weights. Read()
// only loads, and OperandOf() does any arithmetic. For quantised weights, RoundedOperandOf() has
// the scales multiplied in, which costs more for each slice and less for each group.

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
        const uint32_t bytes = BytesOf(slice, output, quad);
        operand.fragments[quad][output] = PairOf(bytes, 0);
        operand.fragments[quad][2 + output] = PairOf(bytes, 2);
      }
    }
    return operand;
  }

  __device__ static auto RoundedOperandOf(const Slice& slice) {
    const auto weights = [&](int output) {
      // An f16 scale has so few bits that this offset and each weight are exact in f32.
      const auto scale = static_cast<float>(slice.scales.at[output]);
      const float offset = -(kByteBase + (kIsInt4 ? 8 : 128)) * scale;
      return EightOf([&](int i) {
        return fmaf(BasePlusByte(BytesOf(slice, output, i / 4), i % 4), scale, offset);
      });
    };
    return RoundedOperand(weights(0), weights(1));
  }

 private:
  // Four integers plus 8 or plus 128, a byte each.
  __device__ static uint32_t BytesOf(const Slice& slice, int output, int quad) {
    const uint2& both = slice.quads[kIsInt4 ? 0 : quad];
    const uint32_t word = output == 0 ? both.x : both.y;
    return kIsInt4 ? word >> 4 * quad & 0x0F0F0F0F : word ^ 0x80808080;
  }

  // The integers of two neighbours among those bytes. A byte in the low bits of a power of two is
  // added to it, which is quicker than a conversion.
  __device__ static uint32_t PairOf(uint32_t bytes, int first) {
    if constexpr (kIsInt4) {
      constexpr uint32_t kOffsets = 0x43084308;  // 128 + 8, twice.
      const uint32_t pair = PermuteBytes(bytes, 0x43, 0x4140 + 0x0101 * first);
      return BitCast<uint32_t>(
          __hsub2(BitCast<__nv_bfloat162>(pair), BitCast<__nv_bfloat162>(kOffsets)));
    } else {
      const auto integer = [&](int index) {
        return BitCast<uint32_t>(BasePlusByte(bytes, index) - (kByteBase + 128));
      };
      return PermuteBytes(integer(first), integer(first + 1), 0x7632);
    }
  }

  uint32_t last_offset_;  // Of the last step.
  const std::byte* panel_;
};

// Any other encoding, by a reader of patch.h. Each weight is decoded in registers, and rounded to
// bf16.
template <typename Reader>
class DecodedSlices {
 public:
  using Slice = typename Reader::Patch;

  __device__ DecodedSlices(const MatrixView& weights, int first_output)
      : reader_(weights,
                Min(first_output, (weights.num_rows - 1) / kBlockOutputs * kBlockOutputs) +
                    SumOutput(0),
                LaneInput()),
        last_step_((weights.num_cols - 1) / kBlockInputs) {}

  __device__ Slice Read(int step) const { return reader_.Read(Min(step, last_step_)); }

  template <int kSteps>
  __device__ void PrefetchSteps(int first) const {
    reader_.template PrefetchBlocks<kSteps>(first);
  }

  __device__ auto OperandOf(const Slice& slice) const {
    const Pack<Eight, 2> weights = reader_.Decode(slice);
    return RoundedOperand(weights.at[0], weights.at[1]);
  }
  __device__ auto RoundedOperandOf(const Slice& slice) const { return OperandOf(slice); }

 private:
  Reader reader_;
  int last_step_;
};

template <typename Slices>
inline constexpr bool kIsDecoded = false;
template <typename Reader>
inline constexpr bool kIsDecoded<DecodedSlices<Reader>> = true;

// The general reader takes many registers, so kernels with it run fewer blocks at a time.
template <typename Slices>
constexpr int BlocksPerProcessor(int usual) {
  return std::is_same_v<Slices, DecodedSlices<PanelReader>> ? 2 : usual;
}

// Both call `launch` with the std::type_identity of the class that reads `weights`, which must be
// HasSlices().
template <typename Launcher>
void WithQuantizedSlices(const MatrixView& weights, Launcher launch) {
  if (weights.encoding == kPlainInt4) {
    launch(std::type_identity<PlainSlices<Codes::kInt4>>());
  } else if (weights.encoding == kPlainInt8) {
    launch(std::type_identity<PlainSlices<Codes::kInt8>>());
  } else if (weights.is_fp8()) {
    launch(std::type_identity<DecodedSlices<Fp8Reader>>());
  } else {
    launch(std::type_identity<DecodedSlices<PanelReader>>());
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
