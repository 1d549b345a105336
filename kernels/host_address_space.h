#pragma once

#include "kernels/page_memory.h"

namespace kvrelay {

// Zeroed host memory. Its granules are huge pages, unless it is small or `is_scattered`: to be used
// in many little pieces. Throws std::bad_alloc if the system has no such range of addresses.
std::unique_ptr<AddressSpace> ReserveOnHost(int64_t size_bytes, bool is_scattered);

}  // namespace kvrelay
