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
  Rows Get(int num_rows, int num_cols) {
    const int64_t num_floats = int64_t{num_rows} * num_cols;
    if (num_floats > capacity_) {
      const int64_t capacity = std::max(num_floats, capacity_ + capacity_ / 2);
      // The old buffer is freed first, so that the device never holds both.
      capacity_ = 0;
      buffer_.reset();
      buffer_ = backend_.Allocate(capacity);
      capacity_ = capacity;
    }
    return num_floats == 0 ? Rows{} : buffer_->View(num_rows, num_cols);
  }

 private:
  Backend& backend_;
  int64_t capacity_ = 0;  // In floats.
  std::unique_ptr<Buffer> buffer_;
};

// What the layers [first_layer, end_layer) of a decoder need to run on the back end that holds
// their weights. The layers run one after another, so they share the scratch memory.
// ActivationBytes() in common/worker/memory.cc must count every buffer here.
struct Workspace {
  Backend& backend;
  const int first_layer;
  const int end_layer;
  // It numbers these layers from 0, as their KvStore does. Plan it before each pass.
  const std::unique_ptr<Attention> attention;

  ScratchRows normalized{backend};  // The input of a product, or the output of a branch.
  ScratchRows qkv{backend};
  ScratchRows attended{backend};
  ScratchRows expanded{backend};  // The wide activations of a feed-forward module.
};

}  // namespace kvrelay
