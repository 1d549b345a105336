#include "kernels/cuda/pinned_pool.h"

namespace kvrelay::cuda {

PinnedPool::PinnedPool(int num_buffers, int64_t buffer_bytes, const Stream& stream)
    : buffer_bytes_(buffer_bytes) {
  shared_->memory = Memory::Pinned(num_buffers * buffer_bytes, stream);
  for (int i = 0; i < num_buffers; ++i)
    shared_->free.push_back(shared_->memory.data<char>() + i * buffer_bytes);
}

std::shared_ptr<char> PinnedPool::Lend(int64_t size_bytes) const {
  std::unique_lock lock(shared_->mutex);
  if (size_bytes > buffer_bytes_ || shared_->free.empty()) return nullptr;
  char* const buffer = shared_->free.back();
  shared_->free.pop_back();
  lock.unlock();
  return {buffer, [shared = shared_](char* returned) {
            const std::lock_guard guard(shared->mutex);
            shared->free.push_back(returned);
          }};
}

bool PinnedPool::Holds(const void* address) const {
  const uintptr_t offset =
      reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(shared_->memory.data());
  return offset < static_cast<uintptr_t>(shared_->memory.size_bytes());
}

}  // namespace kvrelay::cuda
