#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

namespace kvrelay {

// The fixed sizes that a request must fit.
struct EngineLimits {
  int vocab_size = 0;
  int max_context = 0;
  int page_size = 0;
  int num_pages = 0;
  int original_context = std::numeric_limits<int>::max();  // as ModelInfo's

  // The longest sequence, prompt and output together.
  int max_tokens() const {
    return static_cast<int>(std::min<int64_t>(max_context, int64_t{num_pages} * page_size));
  }
};

}  // namespace kvrelay
