#pragma once

#include <optional>

#include "kernels/cpu/kernel_table.h"

namespace kvrelay {

// The target amx_bf16, with its matrix instructions done in software. Absent unless the processor
// has the vector instructions that the target also uses.
std::optional<KernelTable> EmulatedAmxKernels();

}  // namespace kvrelay
