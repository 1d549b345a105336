#pragma once

#include <cstddef>
#include <cstdint>

namespace kvrelay {

inline constexpr int64_t kHugePageBytes = 2 << 20;

// Zeroed host memory that becomes resident only as it is written, in huge pages where the system
// grants them.
class MappedMemory {
 public:
  enum class Use {
    kDense,   // All of it will be written.
    kSparse,  // Most of it may never be written, so no swap is reserved.
  };

  // Throws std::bad_alloc if the system refuses.
  MappedMemory(int64_t size_bytes, Use use);
  ~MappedMemory();

  MappedMemory(const MappedMemory&) = delete;
  MappedMemory& operator=(const MappedMemory&) = delete;

  std::byte* data() const { return data_; }
  int64_t size_bytes() const { return size_bytes_; }

 private:
  int64_t size_bytes_;
  size_t mapping_bytes_;
  void* mapping_;
  std::byte* data_;
};

}  // namespace kvrelay
