#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "common/base/token.h"

namespace kvrelay {

// A hash of the model, the numerics, the scope and all the tokens of a prefix, chained page by
// page. Workers with one page size give a prefix the same key.
using PrefixKey = uint64_t;

// A change to the set of prefixes that the pool has.
struct CacheEvent {
  enum Kind { kStored, kRemoved, kCleared };

  Kind kind = kCleared;
  std::vector<PrefixKey> keys;
  // For kStored, whose pages follow each other: the prefix before them, unless they start a
  // sequence, and their tokens.
  std::optional<PrefixKey> parent;
  std::vector<Token> tokens;
};

}  // namespace kvrelay
