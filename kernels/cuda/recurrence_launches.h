// The kernels of a Recurrence, as functions that queue them. All pointers are to device memory.
#pragma once

#include <cstdint>

#include "kernels/cuda/runtime.h"
#include "kernels/recurrence.h"

namespace kvrelay::cuda {

// A column of a head's matrix must fit the registers of a few lanes.
inline constexpr int kMaxKeyDim = 256;

// Where an input of the convolution lies when a pass begins: in a row of the batch, or in one of
// the rows that `state` keeps. The default value stands for zeros.
struct ConvInput {
  StateId state = kNoState;
  int32_t row = -1;
};

// What the first kernel leaves for the second, for each row: the queries [num_key_heads][key_room],
// the keys in that shape, and [num_heads][value_room + kGateRoom], which is a head's values
// followed by its strength and its decay. The room is padded with zeros, so that the second kernel
// copies it in whole pieces and checks no bounds.
struct TokenLayout {
  static constexpr int kGateRoom = 4;

  constexpr TokenLayout() = default;
  constexpr explicit TokenLayout(const RecurrentShape& shape)
      : num_key_heads(shape.num_key_heads()),
        key_room(shape.key_dim <= kMaxKeyDim / 2 ? kMaxKeyDim / 2 : kMaxKeyDim),
        value_room(static_cast<int>(RoundUp(shape.value_dim, 32))),
        num_floats(ValuesAt(shape.num_heads)) {}

  constexpr int QueryAt(int key_head) const { return key_head * key_room; }
  constexpr int KeyAt(int key_head) const { return QueryAt(num_key_heads + key_head); }
  constexpr int ValuesAt(int head) const {
    return KeyAt(num_key_heads) + head * (value_room + kGateRoom);
  }
  constexpr int GatesAt(int head) const { return ValuesAt(head) + value_room; }

  int num_key_heads = 0;
  int key_room = 0;
  int value_room = 0;
  int num_floats = 0;
};

struct RecurrenceView {
  RecurrentShape shape;
  TokenLayout layout;
  const int32_t* num_sequences = nullptr;
  const int32_t* run_indptr = nullptr;
  const StateRun* runs = nullptr;
  const ConvInput* past_inputs = nullptr;  // [row][num_conv_rows], oldest first
  float* tokens = nullptr;                 // [row][layout.num_floats]
  float* states = nullptr;                 // This layer's part of state 0.
  int64_t state_stride = 0;                // Floats from one state to the next.
  RecurrentWeights weights;
  Rows channels;
  Rows gates;
  Rows out;

  constexpr float* StateOf(StateId state) const { return states + state * state_stride; }
};

// Fills `view.tokens`, for all rows side by side.
void LaunchConvolution(const RecurrenceView& view, const Stream& stream);

// Takes the states through the runs, and fills `view.out`. It works on `width` sequences side by
// side, and the result is right for any number of them.
void LaunchDeltaRule(const RecurrenceView& view, int width, const Stream& stream);

}  // namespace kvrelay::cuda
