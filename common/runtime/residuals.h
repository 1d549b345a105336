#pragma once

#include <span>
#include <vector>

#include "common/base/check.h"
#include "common/format/positions.h"

namespace kvrelay {

// The residual stream of consecutive tokens, as it enters one layer. It is all that a worker needs
// to take a prompt over from the worker that has run the layers before.
struct Residuals {
  int layer = 0;
  SlotRange tokens;           // Indices into the sequence's tokens.
  std::vector<float> values;  // [tokens.size(), hidden_size]

  bool empty() const { return tokens.size() == 0; }

  // The values of `part`, which must lie within `tokens`.
  std::span<const float> ValuesOf(SlotRange part) const {
    KVRELAY_CHECK(!empty() && tokens.begin <= part.begin && part.end <= tokens.end);
    const size_t width = values.size() / tokens.size();
    return std::span(values).subspan((part.begin - tokens.begin) * width, part.size() * width);
  }

  // Unless this is empty, `next` must start where it ends.
  void Append(Residuals next) {
    if (empty()) {
      *this = std::move(next);
      return;
    }
    KVRELAY_CHECK(next.layer == layer && next.tokens.begin == tokens.end);
    tokens.end = next.tokens.end;
    values.insert(values.end(), next.values.begin(), next.values.end());
  }
};

}  // namespace kvrelay
