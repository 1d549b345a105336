// Decoding quantised weights of any encoding, a *patch* at a time: eight inputs of two neighbouring
// outputs. Reading a patch and decoding it are separate, so that a kernel can do other work while
// the loads are under way.
#pragma once

#include "kernels/cuda/elements.h"
#include "kernels/cuda/launches.h"

namespace kvrelay::cuda {

// A byte in the second lowest byte of the float 2^15 is added to it, which is quicker than a
// conversion.
inline constexpr float kByteBase = 0x1p15F;
__device__ inline float BasePlusByte(uint32_t bytes, int index) {
  return BitCast<float>(PermuteBytes(bytes, 0x47000000, 0x7404 + 16 * index));
}

// Both readers take an even `output`, within the last panel at most, and the first of their eight
// inputs within a block. Read() takes a block that exists.

// For the panels of block_encoding.h. The branches depend on the encoding alone, so all lanes take
// the same ones.
class PanelReader {
 public:
  using Words = Pack<uint32_t, 2>;  // One for each output.

  // The aligned words that hold the patch's bits, among others.
  struct Patch {
    Words codes[2];
    uint2 scales;
    uint32_t offsets;
    Words factors[2];
    uint32_t first_factor_bit;
  };

  // `weights` must outlive this.
  __device__ PanelReader(const MatrixView& weights, int output, int input)
      : encoding_(weights.encoding),
        format_(weights.format),
        panel_(weights.data + int64_t{output / kBlockOutputs} * format_.panel_bytes) {
    const auto [low_bits, high_bits] = PlanesOf(encoding_.codes);
    const uint32_t quad = input / kQuadInputs, own = output % kBlockOutputs;
    const uint32_t column = own * sizeof(uint32_t), codes = format_.header_bytes + column;
    codes_[0] = codes + quad * low_bits / 8 * kQuadBytes;
    codes_[1] = codes + (low_bits == 8 ? quad + 1 : low_bits + quad * high_bits / 8) * kQuadBytes;
    if (low_bits < 8 && high_bits == 0) codes_[1] = codes_[0];
    KVRELAY_UNROLL
    for (int i = 0; i < 2; ++i) {
      rotations_[i][0] = (quad + i) * low_bits % 8;
      rotations_[i][1] = (quad + i) * high_bits % 8 - low_bits % 8;
    }

    const uint32_t scale_bytes = encoding_.scale_bytes(), scale = own * scale_bytes;
    scales_ = scale / 8 * 8;
    KVRELAY_UNROLL
    for (int i = 0; i < 2; ++i) {
      const uint32_t last = scale % 8 + (i + 1) * scale_bytes - 1;
      scale_selectors_[i] = (0x1111 * (last + 8) - 0x0123) & 0x7777;
    }
    offsets_ = encoding_.offsets_start() + own * encoding_.offset_bytes() / 4 * 4;
    zero_point_byte_ = own % 4;
    factors_ = encoding_.factors_start() + column;
    factor_bit_ = quad * GroupsPerBlock(encoding_.codes) / kBlockQuads * format_.group_bits;
  }

  // Where a part of the header is missing or has ended, this reads the codes that follow it.
  __device__ Patch Read(uint32_t block) const {
    const auto superblock = static_cast<uint32_t>(uint64_t{block} * format_.reciprocal >> 31);
    const uint32_t within = block - superblock * encoding_.superblock_size;
    const uint32_t header = superblock * format_.superblock_bytes;
    const uint32_t codes = header + within * format_.code_bytes;
    const uint32_t bit = within * format_.block_bits + factor_bit_;
    const std::byte* const factors = panel_ + (header + factors_ + bit / 32 * kQuadBytes);
    return {{Load<Words>(panel_ + (codes + codes_[0])), Load<Words>(panel_ + (codes + codes_[1]))},
            Load<uint2>(panel_ + (header + scales_)),
            Load<uint32_t>(panel_ + (header + offsets_)),
            {Load<Words>(factors), Load<Words>(factors + kQuadBytes)},
            bit};
  }

  __device__ Pack<Eight, 2> Decode(const Patch& patch) const {
    uint32_t quads[2][2];  // [output][quad]
    KVRELAY_UNROLL
    for (int i = 0; i < 4; ++i) {
      const auto bits_of = [&](int word) {
        const uint32_t bits = patch.codes[word].at[i / 2];
        return ShiftPair(bits, bits, rotations_[i % 2][word]) & format_.masks[i % 2][word];
      };
      quads[i / 2][i % 2] = bits_of(0) ^ format_.flip ^ bits_of(1);
    }
    if (format_.has_table) {
      KVRELAY_UNROLL
      for (int i = 0; i < 4; ++i) quads[i / 2][i % 2] = LookUp(quads[i / 2][i % 2]);
    }

    const Scales own = ScalesOf(patch);
    const uint32_t zero_points = (patch.offsets & format_.zero_point_mask) ^ 0x80808080;
    const auto weights = [&](int o) {
      const float zero =
          BasePlusByte(zero_points, zero_point_byte_ + o) + (format_.level_bias - 128);
      return EightOf([&](int i) {
        return own.scales[o] * (BasePlusByte(quads[o][i / 4], i % 4) - zero) + own.mins[o];
      });
    };
    return {{weights(0), weights(1)}};
  }

  // A warp's lanes share the work. Headers are taken to be spread evenly among the blocks, which is
  // near enough.
  template <int kBlocks>
  __device__ void PrefetchBlocks(int first) const {
    constexpr int kLaneBytes = 128;
    static_assert(kBlocks * (CodeBytes(Codes::kInt8) + kLaneBytes) <= kWarpSize * kLaneBytes);
    const auto block_bytes =
        static_cast<int>(uint64_t{format_.superblock_bytes} * format_.reciprocal >> 31);
    const int own = first * block_bytes + Min(Lane() * kLaneBytes, kBlocks * block_bytes - 1);
    Prefetch(panel_ + Min<uint32_t>(own, format_.panel_bytes - 1));
  }

 private:
  struct Scales {
    float scales[2];
    float mins[2];
  };

  // The low word of `high`:`low`, shifted right by `count` modulo 32. It is one instruction.
  __device__ static uint32_t ShiftPair(uint32_t low, uint32_t high, uint32_t count) {
    return static_cast<uint32_t>((uint64_t{high} << 32 | low) >> count % 32);
  }

  __device__ Scales ScalesOf(const Patch& patch) const {
    Scales own;
    KVRELAY_UNROLL
    for (int o = 0; o < 2; ++o) {
      const uint32_t bits =
          PermuteBytes(patch.scales.x, patch.scales.y, scale_selectors_[o]) & format_.scale_mask;
      own.scales[o] = encoding_.scale_type == ScaleType::kF16
                          ? static_cast<float>(BitCast<Pack<__half, 2>>(bits).at[1])
                          : BitCast<float>(bits);
      own.mins[o] =
          static_cast<float>(BitCast<Pack<__half, 2>>(patch.offsets & format_.min_mask).at[o]);
    }
    if (encoding_.scale_type == ScaleType::kPowerOfTwo) {
      KVRELAY_UNROLL
      for (float& scale : own.scales) {
        scale = BitCast<float>(PowerOfTwoBits(BitCast<uint32_t>(scale) >> 24));
      }
    }
    if (!encoding_.has_factors) return own;
    KVRELAY_UNROLL
    for (int o = 0; o < 2; ++o) {
      const int mask = (1 << format_.factor_bits) - 1;
      const auto factors = static_cast<int>(
          ShiftPair(patch.factors[0].at[o], patch.factors[1].at[o], patch.first_factor_bit));
      own.scales[o] *= static_cast<float>((factors & mask) - format_.factor_bias);
      own.mins[o] *= static_cast<float>(factors >> format_.factor_bits & mask);
    }
    return own;
  }

  // A permutation of bytes looks up four codes in one half of the table, and another picks the
  // half.
  __device__ uint32_t LookUp(uint32_t codes) const {
    const uint32_t digits = PermuteBytes(codes | codes >> 4, 0, 0x4420), within = digits & 0x7777;
    return PermuteBytes(PermuteBytes(format_.table[0], format_.table[1], within),
                        PermuteBytes(format_.table[2], format_.table[3], within),
                        0x3210 | (digits >> 1 & 0x4444));
  }

  const BlockEncoding& encoding_;
  const PanelFormat& format_;
  const std::byte* panel_;
  // Where this lane's words are in the first block, in bytes from the start of its header.
  uint32_t codes_[2];
  uint32_t scales_;
  uint32_t offsets_;
  uint32_t factors_;
  // Where its bits are in those words.
  uint32_t rotations_[2][2];     // To the right, by [quad][word].
  uint32_t scale_selectors_[2];  // These move each output's scale to the top of a word.
  int zero_point_byte_;
  uint32_t factor_bit_;
};

// For FP8, in the layout of fp8_layout.h.
class Fp8Reader {
 public:
  struct Patch {
    uint2 codes[2];
    Pack<float, 2> scales;
  };

  __device__ Fp8Reader(const MatrixView& weights, int output, int input)
      : row_bytes_(RoundUp(weights.num_cols, kBlockInputs)),
        codes_(weights.data + int64_t{output} * row_bytes_ + input),
        scales_(weights.fp8_scales.OfPair(output)) {}

  __device__ Patch Read(uint32_t block) const {
    const std::byte* const codes = codes_ + block * kBlockInputs;
    return {{LoadHalfOnce(codes), LoadHalfOnce(codes + row_bytes_)},
            Load<Pack<float, 2>>(scales_.OfBlock(block))};
  }

  // With its exponent and mantissa one bit lower, a code is the f16 of its value over 256.
  __device__ static Pack<Eight, 2> Decode(const Patch& patch) {
    const auto weights = [&](int o) {
      const float scale = 256 * patch.scales.at[o];
      return EightOf([&](int i) {
        const uint32_t quad = i < 4 ? patch.codes[o].x : patch.codes[o].y;
        const uint32_t two = i % 2 == 0 ? quad << 8 : quad;  // In the high bytes of its halves.
        const auto halves = BitCast<Pack<__half, 2>>((two & 0x80008000) | (two >> 1 & 0x3F803F80));
        return scale * static_cast<float>(halves.at[i % 4 / 2]);
      });
    };
    return {{weights(0), weights(1)}};
  }

  // Four blocks of a row make one line of the cache. Neighbouring lanes take a row each.
  template <int kBlocks>
  __device__ void PrefetchBlocks(int first) const {
    static_assert(kBlocks == 4);
    Prefetch(codes_ + Lane() % 2 * row_bytes_ +
             Min<uint32_t>(first * kBlockInputs, row_bytes_ - kBlockInputs));
  }

 private:
  uint32_t row_bytes_;
  const std::byte* codes_;
  Fp8Scales scales_;
};

// Eight stored columns of two outputs of a quantised matrix. `output` and `col` are multiples of
// those sizes.
__device__ inline Pack<Eight, 2> DecodePatch(const MatrixView& matrix, int output, int col) {
  const auto decode = [&](const auto& reader) {
    return reader.Decode(reader.Read(col / kBlockInputs));
  };
  if (matrix.is_fp8()) return decode(Fp8Reader(matrix, output, col % kBlockInputs));
  return decode(PanelReader(matrix, output, col % kBlockInputs));
}

inline constexpr int kLoadedOutputs = 4;

// Sets `weights` to eight stored columns of four outputs, in whichever format the matrix has. Past
// the matrix's edges, they are finite but unspecified.
__device__ inline void LoadWeights(const MatrixView& matrix, int output, int col,
                                   Eight (&weights)[kLoadedOutputs]) {
  if (matrix.is_quantized) {
    KVRELAY_UNROLL
    for (int o = 0; o < kLoadedOutputs; o += 2) {
      const Pack<Eight, 2> pair = DecodePatch(matrix, output + o, col);
      weights[o] = pair.at[0];
      weights[o + 1] = pair.at[1];
    }
    return;
  }
  KVRELAY_UNROLL
  for (int o = 0; o < kLoadedOutputs; ++o) {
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
