#include "kernels/cpu/targets.h"

#include <hwy/targets.h>

#if HWY_ARCH_X86
#include <cpuid.h>
#else
#include <sys/auxv.h>
#endif

namespace kvrelay {

// Each is simd/kernels.cc, compiled for that instruction set.
extern const KernelTable kAvx512Kernels;
extern const KernelTable kAvx2Kernels;
extern const KernelTable kSsse3Kernels;
extern const KernelTable kNeonKernels;

std::vector<const KernelTable*> SupportedKernels() {
  std::vector<const KernelTable*> tables;
  const auto add = [&](const KernelTable& table, bool has_dot) {
    if (has_dot) tables.push_back(table.extended);
    tables.push_back(&table);
  };
#if HWY_ARCH_X86
  unsigned avx512_features = 0, avx_features = 0, other = 0;
  __get_cpuid_count(7, 0, &other, &other, &avx512_features, &other);
  __get_cpuid_count(7, 1, &avx_features, &other, &other, &other);
  const int64_t supported = hwy::SupportedTargets();
  if (supported & HWY_AVX3) {
    const bool has_vnni = avx512_features & bit_AVX512VNNI;
    add(kAvx512Kernels, has_vnni);
    // Intel's processors run the bf16 instruction no faster than the multiply-adds that it
    // replaces.
    if (has_vnni && (avx_features & bit_AVX512BF16)) {
      tables.insert(tables.begin() + (__builtin_cpu_is("intel") ? 1 : 0),
                    kAvx512Kernels.extended->extended);
    }
  }
  if (supported & HWY_AVX2) add(kAvx2Kernels, avx_features & bit_AVXVNNI);
  if (supported & HWY_SSSE3) add(kSsse3Kernels, false);
#else
  add(kNeonKernels, getauxval(AT_HWCAP) & HWCAP_ASIMDDP);  // every 64-bit Arm processor has NEON
#endif
  return tables;
}

std::vector<std::string> CpuTargets() {
  std::vector<std::string> names;
  for (const KernelTable* kernels : SupportedKernels()) names.emplace_back(kernels->name);
  return names;
}

}  // namespace kvrelay
