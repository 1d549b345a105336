#pragma once

#include <cstdint>

namespace kvrelay {

// An index into a model's vocabulary.
using Token = int32_t;

}  // namespace kvrelay
