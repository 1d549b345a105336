#pragma once

#include "kernels/cuda/elements.h"
#include "kernels/cuda/launches.h"

namespace kvrelay::cuda {

inline constexpr int kPatchOutputs = 4;

// Quantised weights of kOutputs outputs and eight inputs, in any encoding of block_encoding.h. The
// branches depend on the encoding alone, so all lanes take the same ones.
template <int kOutputs = kPatchOutputs>
class Patch {
 public:
  // `output` and `col` are multiples of those sizes. Past the last panel, the weights are zero.
  __device__ Patch(const MatrixView& weights, int output, int col)
      : codes_(weights.encoding.codes) {
    if (output >= RoundUp(weights.num_rows, kBlockOutputs)) return;
    const BlockEncoding& encoding = weights.encoding;
    const int width = encoding.superblock_size * kBlockInputs, within = col % width;
    const auto num_blocks = static_cast<int>(DivideUp(weights.num_cols, kBlockInputs));
    const std::byte* const header = weights.data +
                                    output / kBlockOutputs * encoding.PanelBytes(num_blocks) +
                                    col / width * encoding.superblock_bytes();
    ReadCodes(header + encoding.header_bytes() + within / kBlockInputs * CodeBytes(codes_),
              output % kBlockOutputs, col % kBlockInputs);
    KVRELAY_UNROLL
    for (int o = 0; o < kOutputs; ++o) {
      ReadScales(encoding, header, output % kBlockOutputs + o,
                 within * GroupsPerBlock(codes_) / kBlockInputs, scales_[o]);
    }
  }

  __device__ Eight Weights(int output) const {
    const Eight levels = Levels(output);
    const Scales& own = scales_[output];
    return EightOf([&](int i) { return own.scale * (levels.at[i] - own.zero_point) + own.min; });
  }

 private:
  using Quads = Pack<uint32_t, kOutputs>;

  struct Scales {
    float scale;
    float zero_point;  // With the bias of the codes.
    float min;
  };

  // Adds the bits that one plane has of both quads.
  __device__ void ReadPlane(const std::byte* plane, int bits, int first_bit, int first_quad) {
    const uint32_t mask = 0x01010101U * ((1U << bits) - 1);
    KVRELAY_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int position = (first_quad + i) * bits;
      const auto row = Load<Quads>(plane + position / 8 * kQuadBytes);
      KVRELAY_UNROLL
      for (int o = 0; o < kOutputs; ++o) {
        quads_[i].at[o] |= (row.at[o] >> position % 8 & mask) << first_bit;
      }
    }
  }

  __device__ void ReadCodes(const std::byte* block, int output, int input) {
    if (codes_ == Codes::kFp8) {
      using Bytes = std::conditional_t<kOutputs == 2, uint16_t, uint32_t>;
      KVRELAY_UNROLL
      for (int i = 0; i < kEight; ++i) {
        const uint32_t bytes =
            *reinterpret_cast<const Bytes*>(block + (input + i) * kBlockOutputs + output);
        KVRELAY_UNROLL
        for (int o = 0; o < kOutputs; ++o) {
          quads_[i / kQuadInputs].at[o] |= (bytes >> 8 * o & 0xFF) << i % kQuadInputs * 8;
        }
      }
      return;
    }
    const Planes planes = PlanesOf(codes_);
    const std::byte* const low = block + output * kQuadInputs;
    ReadPlane(low, planes.low_bits, 0, input / kQuadInputs);
    if (planes.high_bits == 0) return;
    ReadPlane(low + planes.low_bits * kQuadBytes, planes.high_bits, planes.low_bits,
              input / kQuadInputs);
  }

  template <typename T>
  __device__ static T Element(const std::byte* part, int output) {
    return reinterpret_cast<const T*>(part)[output];
  }

  __device__ static float ReadScale(ScaleType type, const std::byte* header, int output) {
    if (type == ScaleType::kF16) return static_cast<float>(Element<__half>(header, output));
    if (type == ScaleType::kBF16) return static_cast<float>(Element<__nv_bfloat16>(header, output));
    if (type == ScaleType::kF32) return Element<float>(header, output);
    return BitCast<float>(PowerOfTwoBits(Element<uint8_t>(header, output)));
  }

  __device__ static void ReadScales(const BlockEncoding& encoding, const std::byte* header,
                                    int output, int group, Scales& scales) {
    scales.scale = ReadScale(encoding.scale_type, header, output);
    const std::byte* const offsets = header + encoding.offsets_start();
    scales.zero_point = static_cast<float>(encoding.offsets == Offsets::kZeroPoints
                                               ? Element<int8_t>(offsets, output)
                                               : encoding.code_bias());
    if (encoding.offsets == Offsets::kMins) {
      scales.min = static_cast<float>(Element<__half>(offsets, output));
    }
    if (!encoding.has_factors) return;
    const auto* words = reinterpret_cast<const uint32_t*>(header + encoding.factors_start());
    const auto factor = [&](int index) {
      return static_cast<float>(StoredFactor(encoding.codes, words + output, index) -
                                encoding.factor_bias());
    };
    scales.scale *= factor(group * encoding.factors_per_group());
    if (encoding.has_offsets()) scales.min *= factor(2 * group + 1);
  }

  __device__ Eight Levels(int output) const {
    const auto code = [&](int i) {
      return quads_[i / kQuadInputs].at[output] >> i % kQuadInputs * 8 & 0xFF;
    };
    if (codes_ == Codes::kFp8) return EightOf([&](int i) { return Fp8Level(code(i)); });
    if (codes_ == Codes::kIq4 || codes_ == Codes::kFp4) {
      return EightOf([&](int i) { return static_cast<float>(TableLevel(codes_, code(i))); });
    }
    // A byte in the low bits of 2^23 is added to it, which is quicker than a conversion.
    return EightOf([&](int i) { return BitCast<float>(0x4B000080 ^ code(i)) - (0x1p23F + 128); });
  }

  Codes codes_;
  Scales scales_[kOutputs] = {};
  Quads quads_[2] = {};  // A byte for each code.
};

// Sets `weights` to eight stored columns of four outputs, in whichever format the matrix has. Past
// the matrix's edges, they are finite but unspecified.
__device__ inline void LoadWeights(const MatrixView& matrix, int output, int col,
                                   Eight (&weights)[kPatchOutputs]) {
  if (matrix.is_quantized) {
    const Patch<> patch(matrix, output, col);
    KVRELAY_UNROLL
    for (int o = 0; o < kPatchOutputs; ++o) weights[o] = patch.Weights(o);
    return;
  }
  KVRELAY_UNROLL
  for (int o = 0; o < kPatchOutputs; ++o) {
    const int64_t row = Min(output + o, matrix.num_rows - 1);
    weights[o] =
        LoadEight(matrix.data, matrix.dtype, row * matrix.num_cols + col, matrix.num_cols - col);
  }
}

// The inputs that those columns multiply, or zeros past the last.
__device__ inline Eight LoadInputs(const MatrixView& matrix, const float* x, int col) {
  if (matrix.input_order == nullptr) return LoadEight(x + col, matrix.num_cols - col);
  return EightOf(
      [&](int i) { return col + i < matrix.num_cols ? x[matrix.input_order[col + i]] : 0.0F; });
}

}  // namespace kvrelay::cuda
