// What happens to a value that f16 cannot hold.
//
// It becomes NaN, on every device. Clamping it would change answers silently. An infinity could
// too: in a key it can give its token an attention weight of zero, and a soft cap makes it finite
// again. A NaN always reaches the logits that depend on it, and the sampler then reports a failure.
#pragma once

#include <cstdint>
#include <cstring>
#include <string_view>

namespace kvrelay {

inline constexpr float kLargestF16 = 65504;

// The least magnitude that does not round to a finite f16.
inline constexpr float kF16Overflow = 65520;

// Whether any of these f16 elements is NaN. This checks KV that leaves the worker, which no sampler
// here will see.
inline bool HasF16Nan(std::string_view elements) {
  bool has_nan = false;
  for (size_t i = 0; i + sizeof(uint16_t) <= elements.size(); i += sizeof(uint16_t)) {
    uint16_t bits = 0;
    std::memcpy(&bits, &elements[i], sizeof bits);
    has_nan |= (bits & 0x7FFF) > 0x7C00;
  }
  return has_nan;
}

}  // namespace kvrelay
