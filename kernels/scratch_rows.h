#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>

#include "kernels/backend.h"

namespace kvrelay {

// Device memory for one activation tensor. It grows on demand, and is then reused.
class ScratchRows {
 public:
  explicit ScratchRows(Backend& backend) : backend_(backend) {}

  // The contents are kept unless the memory has to grow.
  Rows Get(int num_rows, int num_cols, DType dtype = DType::kF32) {
    const int64_t num_floats = FloatsToHold(int64_t{num_rows} * num_cols, dtype);
    if (num_floats > capacity_) {
      const int64_t capacity = std::max(num_floats, capacity_ + capacity_ / 2);
      // The old buffer is freed first, so that the device never holds both.
      capacity_ = 0;
      buffer_.reset();
      buffer_ = backend_.Allocate(capacity);
      capacity_ = capacity;
    }
    return num_floats == 0 ? Rows{} : buffer_->View(num_rows, num_cols, dtype);
  }

 private:
  Backend& backend_;
  int64_t capacity_ = 0;  // In floats.
  std::unique_ptr<Buffer> buffer_;
};

}  // namespace kvrelay
