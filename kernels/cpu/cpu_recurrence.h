#pragma once

#include <memory>

#include "kernels/cpu/kernel_table.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/recurrence.h"

namespace kvrelay {

// It works on a HostStateStore. `kernels` and `pool` must outlive it.
std::unique_ptr<Recurrence> CreateCpuRecurrence(const RecurrentShape& shape,
                                                const KernelTable& kernels, ThreadPool& pool);

}  // namespace kvrelay
