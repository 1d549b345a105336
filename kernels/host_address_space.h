#pragma once

#include "kernels/page_memory.h"

namespace kvrelay {

// Reserves zeroed host memory. Its granules are huge pages, unless the range is small or
// `is_scattered` says that it will be used in many small pieces. Throws std::bad_alloc if the
// system has no such range of addresses.
std::unique_ptr<AddressSpace> ReserveOnHost(int64_t size_bytes, bool is_scattered);

}  // namespace kvrelay
