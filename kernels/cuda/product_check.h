#pragma once

#include <functional>

#include "kernels/cuda/product_launches.h"

namespace kvrelay::cuda {

using ProductLauncher = std::function<void(const ProductView& product, SumScratch scratch)>;

// Has `launch` multiply a few dozen rows by random weights with `num_inputs` columns, and compares
// the results with a loop on the host. Throws std::runtime_error, which describes the first that
// differs. The inputs lose nothing as bf16 or as scaled E4M3, but the weights may be rounded to
// bf16. It does so for a result in f32 and for one in bf16.
void CheckProduct(const BlockEncoding& encoding, int num_inputs, const ProductLauncher& launch,
                  const Stream& stream, Uploader& uploader);

}  // namespace kvrelay::cuda
