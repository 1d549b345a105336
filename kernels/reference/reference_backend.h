#pragma once

#include <memory>

#include "kernels/backend.h"

namespace kvrelay {

// The definition of every op as plain loops with double accumulators, on one thread. It is slow:
// it exists for the other back ends to be checked against. Its device memory is host memory.
std::unique_ptr<Backend> CreateReferenceBackend();

}  // namespace kvrelay
