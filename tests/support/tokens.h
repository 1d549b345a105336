#pragma once

#include <random>
#include <vector>

#include "common/base/token.h"

namespace kvrelay::test {

// Ordinary tokens of every test vocabulary. Equal seeds give equal prefixes.
inline std::vector<Token> SomeTokens(int count, unsigned seed = 1) {
  std::mt19937 random(seed);
  std::vector<Token> tokens(count);
  for (Token& token : tokens) token = 3 + static_cast<Token>(random() % 290);
  return tokens;
}

}  // namespace kvrelay::test
