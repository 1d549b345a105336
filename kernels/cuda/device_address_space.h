#pragma once

#include "kernels/cuda/runtime.h"
#include "kernels/page_memory.h"

namespace kvrelay::cuda {

bool HasVirtualMemory(const Stream& stream);

// Addresses on a stream's device, through the driver's virtual memory API. A device that lacks that
// API gets all the memory at once. The granule is rounded down to a multiple of the driver's, and
// is at least that. Failures throw, as those of runtime.h do.
std::unique_ptr<AddressSpace> ReserveOnDevice(int64_t size_bytes, int64_t wanted_granule_bytes,
                                              const Stream& stream);

}  // namespace kvrelay::cuda
