#include "kernels/cpu/targets.h"

#include <hwy/targets.h>

#include <algorithm>

#if HWY_ARCH_X86
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#else
#include <sys/auxv.h>
#endif

namespace kvrelay {

// Each is simd/kernels.cc, compiled for that instruction set. The tables are listed best first.
extern const std::span<const KernelTable> kAvx512Kernels;
extern const std::span<const KernelTable> kAvx2Kernels;
extern const std::span<const KernelTable> kSsse3Kernels;
extern const std::span<const KernelTable> kNeonKernels;

namespace {

void AddSupported(std::span<const KernelTable> family, unsigned features,
                  std::vector<const KernelTable*>& tables) {
  for (const KernelTable& table : family) {
    if ((table.features & ~features) == 0) tables.push_back(&table);
  }
}

constexpr unsigned FeatureIf(bool is_present, CpuFeature feature) {
  return is_present ? unsigned{feature} : 0;
}

#if HWY_ARCH_X86
// Linux lets a process use AMX only after it has asked, because signal frames then grow.
bool RequestAmx() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

}  // namespace

std::vector<const KernelTable*> SupportedKernels() {
  std::vector<const KernelTable*> tables;
#if HWY_ARCH_X86
  unsigned avx512_bits = 0, amx_bits = 0, later_bits = 0, other = 0;
  __get_cpuid_count(7, 0, &other, &other, &avx512_bits, &amx_bits);
  __get_cpuid_count(7, 1, &later_bits, &other, &other, &other);
  const int64_t supported = hwy::SupportedTargets();
  if (supported & HWY_AVX3) {
    constexpr unsigned kAllOfAmx = 1U << 22 | 1U << 24 | 1U << 25;  // bf16, tiles and int8
    AddSupported(kAvx512Kernels,
                 FeatureIf(avx512_bits & bit_AVX512VNNI, kByteDot) |
                     FeatureIf(later_bits & bit_AVX512BF16, kBf16Dot) |
                     FeatureIf((amx_bits & kAllOfAmx) == kAllOfAmx && RequestAmx(), kByteMatrix),
                 tables);
    // Intel's processors run AVX-512 BF16 no faster than the multiply-adds that it replaces.
    if (__builtin_cpu_is("intel")) {
      std::stable_partition(tables.begin(), tables.end(), [](const KernelTable* table) {
        return (table->features & (kBf16Dot | kByteMatrix)) == 0;
      });
    }
  }
  if (supported & HWY_AVX2) {
    AddSupported(kAvx2Kernels, FeatureIf(later_bits & bit_AVXVNNI, kByteDot), tables);
  }
  if (supported & HWY_SSSE3) AddSupported(kSsse3Kernels, 0, tables);
#else
  // Every 64-bit Arm processor has NEON.
  AddSupported(kNeonKernels,
               FeatureIf(getauxval(AT_HWCAP) & HWCAP_ASIMDDP, kByteDot) |
                   FeatureIf(getauxval(AT_HWCAP2) & HWCAP2_I8MM, kByteMatrix),
               tables);
#endif
  return tables;
}

std::vector<std::string> CpuTargets() {
  std::vector<std::string> names;
  for (const KernelTable* kernels : SupportedKernels()) names.emplace_back(kernels->name);
  return names;
}

}  // namespace kvrelay
