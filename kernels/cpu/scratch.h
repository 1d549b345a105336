#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>

namespace kvrelay {

inline constexpr int kCacheLineBytes = 64;

// Uninitialised elements that start on a cache line. It only grows, so that steady work does not
// allocate.
template <class T>
class Scratch {
 public:
  // Loses the contents if it has to grow.
  void Reserve(int64_t count) {
    if (count <= capacity_) return;
    const int64_t capacity = std::max(count, 2 * capacity_);
    data_.reset(static_cast<T*>(::operator new(capacity * sizeof(T), kAlignment)));
    capacity_ = capacity;
  }

  T* data() const { return data_.get(); }

 private:
  static constexpr std::align_val_t kAlignment{kCacheLineBytes};

  struct Free {
    void operator()(T* data) const { ::operator delete(data, kAlignment); }
  };

  std::unique_ptr<T, Free> data_;
  int64_t capacity_ = 0;
};

}  // namespace kvrelay
