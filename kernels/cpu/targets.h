// The instruction sets of this build, and the choice among them.
#pragma once

#include <span>
#include <vector>

#include "kernels/cpu/cpu_backend.h"
#include "kernels/cpu/kernel_table.h"

namespace kvrelay {

// The instruction sets that this processor runs, best first.
std::vector<const KernelTable*> SupportedKernels();

// CreateCpuBackend(), choosing among `candidates`, which must outlive the back end.
CpuBackendResult CreateCpuBackendFrom(std::span<const KernelTable* const> candidates,
                                      const CpuOptions& options);

}  // namespace kvrelay
