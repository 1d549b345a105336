#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>

#include "kernels/backend.h"

namespace kvrelay {

// Device memory for activations of one width, which grows on demand and is then reused.
class ScratchRows {
 public:
  ScratchRows(Backend& backend, int num_cols) : backend_(backend), num_cols_(num_cols) {}

  // The contents are unspecified.
  Rows Get(int num_rows) {
    if (num_rows > capacity_) {
      const int capacity = std::max(num_rows, capacity_ + capacity_ / 2);
      capacity_ = 0;
      buffer_.reset();  // first, so that the device never holds both
      buffer_ = backend_.Allocate(int64_t{capacity} * num_cols_);
      capacity_ = capacity;
    }
    return {buffer_->data(), num_rows, num_cols_, num_cols_};
  }

 private:
  Backend& backend_;
  int num_cols_;
  int capacity_ = 0;  // rows
  std::unique_ptr<Buffer> buffer_;
};

}  // namespace kvrelay
