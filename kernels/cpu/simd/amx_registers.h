// Intel's AMX instructions, which multiply matrices held in eight registers. They are written as
// assembly, so that the code around them needs no more than plain AVX-512.
#pragma once

#include <cstdint>

namespace kvrelay {

// The operand of `ldtilecfg`, which gives each register its shape.
struct alignas(64) AmxShapes {
  uint8_t palette = 1;
  uint8_t reserved[15] = {};
  uint16_t row_bytes[16] = {};
  uint8_t num_rows[16] = {};
};
static_assert(sizeof(AmxShapes) == 64);

// The calling thread has the registers while an object of this class exists.
class AmxRegisters {
 public:
  explicit AmxRegisters(const AmxShapes& shapes) { asm volatile("ldtilecfg %0" : : "m"(shapes)); }
  ~AmxRegisters() { asm volatile("tilerelease"); }
  AmxRegisters(const AmxRegisters&) = delete;
  AmxRegisters& operator=(const AmxRegisters&) = delete;

  template <int kRegister>
  static void Zero() {
    asm volatile("tilezero %%tmm%c0" : : "i"(kRegister));
  }

  // Rows lie `stride` bytes apart.
  template <int kRegister>
  static void Load(const void* source, int64_t stride) {
    asm volatile("tileloadd (%1,%2,1), %%tmm%c0"
                 :
                 : "i"(kRegister), "r"(source), "r"(stride)
                 : "memory");
  }

  template <int kRegister>
  static void Store(void* target, int64_t stride) {
    asm volatile("tilestored %%tmm%c0, (%1,%2,1)"
                 :
                 : "i"(kRegister), "r"(target), "r"(stride)
                 : "memory");
  }

  // sums[row][output] += inputs[row][term] * weights[term][output], summed over the terms. A term
  // is a pair of bf16 values.
  template <int kSums, int kInputs, int kWeights>
  static void MultiplyBf16() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0"
                 :
                 : "i"(kSums), "i"(kInputs), "i"(kWeights));
  }

  // The same, where a term is four bytes: signed in the inputs, and unsigned in the weights.
  template <int kSums, int kInputs, int kWeights>
  static void MultiplyBytes() {
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0"
                 :
                 : "i"(kSums), "i"(kInputs), "i"(kWeights));
  }
};

}  // namespace kvrelay
