#pragma once

#include <cstdint>

namespace kvrelay {

// An index into a model's vocabulary.
using Token = int32_t;

// Takes the place of a token whose KV came from an embedding, or whose id is not known.
inline constexpr Token kNoToken = -1;

}  // namespace kvrelay
