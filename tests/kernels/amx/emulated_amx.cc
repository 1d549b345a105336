#include "tests/kernels/amx/emulated_amx.h"

#include <bit>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "kernels/cpu/simd/amx.h"
#include "kernels/cpu/targets.h"

namespace kvrelay {

extern const std::span<const KernelTable> kAvx512Kernels;

namespace {

// AmxRegisters, as Intel's manual describes the instructions. Where one would fault, this aborts.
class EmulatedRegisters {
 public:
  explicit EmulatedRegisters(const AmxShapes& shapes) { state_.shapes = shapes; }
  ~EmulatedRegisters() { state_ = {}; }

  template <int kRegister>
  static void Zero() {
    Require(NumRows(kRegister) > 0);
    std::memset(state_.terms[kRegister], 0, sizeof state_.terms[kRegister]);
  }

  template <int kRegister>
  static void Load(const void* source, int64_t stride) {
    Zero<kRegister>();
    for (int row = 0; row < NumRows(kRegister); ++row) {
      std::memcpy(state_.terms[kRegister][row], static_cast<const char*>(source) + row * stride,
                  state_.shapes.row_bytes[kRegister]);
    }
  }

  template <int kRegister>
  static void Store(void* target, int64_t stride) {
    for (int row = 0; row < NumRows(kRegister); ++row) {
      std::memcpy(static_cast<char*>(target) + row * stride, state_.terms[kRegister][row],
                  state_.shapes.row_bytes[kRegister]);
    }
  }

  template <int kSums, int kInputs, int kWeights>
  static void MultiplyBf16() {
    ForEachSum(kSums, kInputs, kWeights, [](uint32_t& sum, int row, int output) {
      float lower = 0, upper = 0;
      for (int k = 0; k < NumRows(kWeights); ++k) {
        const uint32_t x = state_.terms[kInputs][row][k], w = state_.terms[kWeights][k][output];
        lower += std::bit_cast<float>(x << 16) * std::bit_cast<float>(w << 16);
        upper += std::bit_cast<float>(x & 0xFFFF0000) * std::bit_cast<float>(w & 0xFFFF0000);
      }
      sum = std::bit_cast<uint32_t>(std::bit_cast<float>(sum) + (lower + upper));
    });
  }

  template <int kSums, int kInputs, int kWeights>
  static void MultiplyBytes() {
    ForEachSum(kSums, kInputs, kWeights, [](uint32_t& sum, int row, int output) {
      for (int k = 0; k < NumRows(kWeights); ++k) {
        const uint32_t x = state_.terms[kInputs][row][k], w = state_.terms[kWeights][k][output];
        for (const int shift : {0, 8, 16, 24}) {
          sum += static_cast<int8_t>(x >> shift) * static_cast<uint8_t>(w >> shift);
        }
      }
    });
  }

 private:
  struct State {
    AmxShapes shapes;
    uint32_t terms[8][kAmxSide][kAmxSide];
  };

  static void Require(bool condition) {
    if (!condition) std::abort();
  }
  static int NumRows(int index) { return state_.shapes.num_rows[index]; }
  static int NumCols(int index) { return state_.shapes.row_bytes[index] / 4; }

  static void ForEachSum(int sums, int inputs, int weights, void (*add)(uint32_t&, int, int)) {
    Require(NumRows(sums) == NumRows(inputs) && NumCols(sums) == NumCols(weights) &&
            NumCols(inputs) == NumRows(weights));
    for (int row = 0; row < NumRows(sums); ++row) {
      for (int col = 0; col < NumCols(sums); ++col) add(state_.terms[sums][row][col], row, col);
    }
  }

  static thread_local State state_;
};

thread_local EmulatedRegisters::State EmulatedRegisters::state_;

}  // namespace

std::optional<KernelTable> EmulatedAmxKernels() {
  namespace simd = HWY_NAMESPACE;
  if (std::ranges::count(CpuTargets(), "avx512_bf16") == 0) return std::nullopt;
  KernelTable table =
      *std::ranges::find(kAvx512Kernels, std::string_view("amx_bf16"), &KernelTable::name);
  table.multiply = simd::MultiplyWithAmx<EmulatedRegisters>;
  table.multiply_quantized =
      simd::MultiplyQuantized<true, simd::PanelPairs<simd::AmxBytes<EmulatedRegisters>>>;
  return table;
}

}  // namespace kvrelay
