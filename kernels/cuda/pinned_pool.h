#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "kernels/cuda/runtime.h"

namespace kvrelay::cuda {

// Equal buffers of page-locked memory. A lent buffer keeps the memory alive. Thread-safe.
class PinnedPool {
 public:
  PinnedPool(int num_buffers, int64_t buffer_bytes, const Stream& stream);

  // Returns null if all buffers are lent, or if they are smaller than `size_bytes`.
  std::shared_ptr<char> Lend(int64_t size_bytes) const;
  bool Holds(const void* address) const;

 private:
  struct Shared {
    Memory memory;
    std::mutex mutex;
    std::vector<char*> free;
  };

  const int64_t buffer_bytes_;
  const std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
};

}  // namespace kvrelay::cuda
