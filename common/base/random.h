#pragma once

#include <cstdint>
#include <string>

namespace kvrelay {

// All differ from call to call and from process to process. Thread-safe.
uint64_t RandomBits();
// 53 bits, so that it survives JSON readers that hold numbers as doubles.
inline uint64_t RandomSeed() { return RandomBits() >> 11; }
// 16 hex digits.
std::string RandomId();

}  // namespace kvrelay
