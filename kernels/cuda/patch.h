#pragma once

#include "kernels/cuda/elements.h"
#include "kernels/cuda/launches.h"

namespace kvrelay::cuda {

inline constexpr int kQuadBytes = kBlockOutputs * kQuadInputs;
inline constexpr int kPatchOutputs = 4;

// Quantised weights of four outputs and eight inputs, which take one or two accesses.
class Patch {
 public:
  // `output` and `input` are multiples of those sizes. Past the last panel, the weights are zero.
  __device__ Patch(const MatrixView& weights, int output, int input)
      : offset_(weights.format == WeightFormat::kInt4 ? kInt4Offset : 128) {
    if (output >= RoundUp(weights.num_rows, kBlockOutputs)) return;
    const int64_t index =
        output / kBlockOutputs * DivideUp(weights.num_cols, kBlockInputs) + input / kBlockInputs;
    const std::byte* block = weights.data + index * BlockBytes(weights.format);
    const int within = output % kBlockOutputs, quad = input % kBlockInputs / kQuadInputs;
    scales_ = Load<Scales>(block + within * sizeof(__half));
    const std::byte* first = block + kBlockScaleBytes + within * kQuadInputs;
    const bool is_int4 = weights.format == WeightFormat::kInt4;
    const auto low = Load<Quads>(first + (is_int4 ? quad / 2 : quad) * kQuadBytes);
    const auto high = is_int4 ? low : Load<Quads>(first + (quad + 1) * kQuadBytes);
    KVRELAY_UNROLL
    for (int o = 0; o < kPatchOutputs; ++o) {
      quads_[0].at[o] = is_int4 ? low.at[o] & 0x0F0F0F0F : low.at[o] ^ 0x80808080;
      quads_[1].at[o] = is_int4 ? high.at[o] >> 4 & 0x0F0F0F0F : high.at[o] ^ 0x80808080;
    }
  }

  __device__ float Scale(int output) const { return static_cast<float>(scales_.at[output]); }

  // A byte in the low bits of 2^23 is added to it, which is quicker than a conversion.
  __device__ float Integer(int output, int input) const {
    const uint32_t byte = quads_[input / kQuadInputs].at[output] >> input % kQuadInputs * 8 & 0xFF;
    return BitCast<float>(0x4B000000 | byte) - (0x1p23F + offset_);
  }

  __device__ Eight Weights(int output) const {
    return EightOf([&](int i) { return Scale(output) * Integer(output, i); });
  }

 private:
  using Scales = Pack<__half, kPatchOutputs>;
  using Quads = Pack<uint32_t, kPatchOutputs>;

  float offset_;
  Scales scales_ = {};
  Quads quads_[2] = {};  // a byte for each integer, plus the offset
};

// Sets `weights` to eight inputs of four outputs, in whichever format the matrix has. Past the
// matrix's edges, they are finite but unspecified.
__device__ inline void LoadWeights(const MatrixView& matrix, int output, int input,
                                   Eight (&weights)[kPatchOutputs]) {
  if (matrix.format != WeightFormat::kAsStored) {
    const Patch patch(matrix, output, input);
    KVRELAY_UNROLL
    for (int o = 0; o < kPatchOutputs; ++o) weights[o] = patch.Weights(o);
    return;
  }
  KVRELAY_UNROLL
  for (int o = 0; o < kPatchOutputs; ++o) {
    const int64_t row = Min(output + o, matrix.num_rows - 1);
    weights[o] = LoadEight(matrix.data, matrix.dtype, row * matrix.num_cols + input,
                           matrix.num_cols - input);
  }
}

}  // namespace kvrelay::cuda
