#include "kernels/cpu/targets.h"

#include <hwy/targets.h>

namespace kvrelay {

// Each is simd/kernels.cc, compiled for that instruction set.
extern const KernelTable kAvx512Kernels;
extern const KernelTable kAvx2Kernels;
extern const KernelTable kSsse3Kernels;
extern const KernelTable kNeonKernels;

std::vector<const KernelTable*> SupportedKernels() {
#if HWY_ARCH_X86
  const int64_t supported = hwy::SupportedTargets();
  std::vector<const KernelTable*> tables;
  if (supported & HWY_AVX3) tables.push_back(&kAvx512Kernels);
  if (supported & HWY_AVX2) tables.push_back(&kAvx2Kernels);
  if (supported & HWY_SSSE3) tables.push_back(&kSsse3Kernels);
  return tables;
#else
  return {&kNeonKernels};  // part of every 64-bit Arm processor
#endif
}

std::vector<std::string> CpuTargets() {
  std::vector<std::string> names;
  for (const KernelTable* kernels : SupportedKernels()) names.emplace_back(kernels->name);
  return names;
}

}  // namespace kvrelay
