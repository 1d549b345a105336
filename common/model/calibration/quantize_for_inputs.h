#pragma once

#include <cstddef>
#include <span>

#include "kernels/backend.h"
#include "kernels/cpu/thread_pool.h"

namespace kvrelay {

// Quantises the stacked rows of `parts` to int4, so that their product with rows like `inputs`
// changes as little as it can. Fills QuantizedShape(parts, kInt4).size_bytes() bytes at `out`.
// `inputs` are on `cpu`. The bytes do not depend on the number of threads in `cpu` or `pool`.
void QuantizeForInputs(std::span<const HostMatrix> parts, Rows inputs, Backend& cpu,
                       ThreadPool& pool, std::byte* out);

}  // namespace kvrelay
