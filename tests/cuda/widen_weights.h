#pragma once

#include <deque>
#include <vector>

#include "kernels/dtype.h"
#include "tests/support/checkpoint_copy.h"

namespace kvrelay::test {

// The device rounds a product's inputs to the type of its weights, which would hide small faults.
inline void WidenWeights(const CheckpointCopy& copy) {
  std::deque<std::vector<float>> held;
  copy.EditTensors([&](Tensors& tensors) {
    for (auto& [name, tensor] : tensors) {
      const DType dtype = *tensor.FloatType();
      std::vector<float>& values = held.emplace_back(tensor.bytes.size() / SizeOf(dtype));
      Convert(tensor.bytes.data(), dtype, values.data(), DType::kF32, values.size());
      tensor.dtype = "F32";
      tensor.bytes = {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)};
    }
  });
}

}  // namespace kvrelay::test
