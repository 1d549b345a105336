#pragma once

#include <cstdint>

namespace kvrelay {

// What a Backend also is if its memory is not the host's.
class OwnMemory {
 public:
  virtual int64_t FreeBytes() const = 0;

 protected:
  ~OwnMemory() = default;
};

}  // namespace kvrelay
