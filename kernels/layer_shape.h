// What one layer of a model keeps from token to token.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "kernels/dtype.h"

namespace kvrelay {

// The state of one sequence in one recurrent layer. It has this size however long the sequence is,
// and is always f32. It consists of the convolution's latest inputs, oldest first,
// [num_conv_rows, num_channels], and then a matrix for each head, [num_heads, key_dim, value_dim].
// Before the first token it is all zeros.
struct RecurrentShape {
  // A larger state would not fit one chunk of a transfer.
  static constexpr int64_t kMaxBytes = 8 << 20;

  int num_heads = 0;
  int key_dim = 0;
  int value_dim = 0;
  int num_conv_rows = 0;
  int num_channels = 0;

  // The channels hold a query and a key for each key head, and a value for each head.
  constexpr int num_key_heads() const {
    return (num_channels - num_heads * value_dim) / (2 * key_dim);
  }
  constexpr int64_t conv_floats() const { return int64_t{num_conv_rows} * num_channels; }
  constexpr int64_t matrix_floats() const { return int64_t{num_heads} * key_dim * value_dim; }
  constexpr int64_t num_floats() const { return conv_floats() + matrix_floats(); }
  constexpr int64_t size_bytes() const { return num_floats() * int64_t{sizeof(float)}; }
  bool operator==(const RecurrentShape&) const = default;
};

// A layer has keys and values in pages, or a recurrent state, or neither if it attends to the keys
// and values of another layer.
struct LayerShape {
  int num_heads = 0;  // Of keys and values.
  int head_dim = 0;
  RecurrentShape recurrent = {};

  bool has_pages() const { return num_heads > 0; }
  bool is_recurrent() const { return recurrent.num_heads > 0; }

  // The size of one token's key or value in one head, in the type `as`, with its scale if it has
  // one.
  int64_t HeadBytes(DType as) const { return head_dim * SizeOf(as) + SizeOfScale(as); }
  // A slot is one token's keys and values or, in a recurrent layer, one sequence's whole state.
  int64_t SlotBytes(DType as) const {
    return int64_t{2} * num_heads * HeadBytes(as) + recurrent.size_bytes();
  }
  bool operator==(const LayerShape&) const = default;
};

// The layers whose keys and values matter only for the latest `size` tokens. By default, none.
struct SlidingWindow {
  int size = 0;
  std::vector<bool> layers = {};  // [num_layers], or empty if `size` is 0

  bool Contains(int layer) const { return size > 0 && layers[layer]; }
  // In those layers, a sequence of `num_slots` can go on without the slots before this one.
  int FirstSlot(int num_slots) const { return std::max(0, num_slots - size); }
};

}  // namespace kvrelay
