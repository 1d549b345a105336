#pragma once

#include <memory>

#include "kernels/attention.h"
#include "kernels/cpu/kernel_table.h"
#include "kernels/cpu/thread_pool.h"

namespace kvrelay {

// Attention over a CpuKvStore. `kernels` and `pool` must outlive it.
std::unique_ptr<Attention> CreateCpuAttention(const AttentionSpec& spec, const KernelTable& kernels,
                                              InputForm bf16_form, ThreadPool& pool);

}  // namespace kvrelay
