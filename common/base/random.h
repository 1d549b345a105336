#pragma once

#include <cstdint>
#include <string>

namespace kvrelay {

// Both differ from call to call and from process to process. Thread-safe.
uint64_t RandomBits();
// 16 hex digits.
std::string RandomId();

}  // namespace kvrelay
