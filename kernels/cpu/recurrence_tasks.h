// The arguments of the inner loops of a Recurrence. Each task is a part of one sequence's work in
// one layer, and goes through all of the sequence's runs in order.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/cpu/arithmetic.h"
#include "kernels/tensor.h"

namespace kvrelay {

// A head's matrix is updated in strips of this many columns, which do not depend on each other.
// With 128 rows, a strip stays in the first-level cache while the tokens of a run pass.
inline constexpr int kStripColumns = 32;

// A StateRun, with the addresses of its states' first layers.
struct HostRun {
  Range rows;
  const float* from;  // Null for zeros.
  float* to;
};

// Convolves the channels of one query, key or value head, and applies SiLU.
struct ConvolutionTask {
  std::span<const HostRun> runs;
  int64_t state_offset;  // Of these channels in a state's oldest row, in floats.
  int state_stride;      // Floats from one of those rows to the next.
  Rows weights;          // [size, num_taps]
  Rows inputs;           // [rows of the batch, size]
  float length;          // Unless it is 0, each result is scaled to this length.
  float* out;            // [rows of the batch][size]

  const float* zeros;    // [size]
  float* taps;           // scratch [num_taps][size]
  const float** window;  // scratch [num_taps]
};

// Takes one strip of one head's matrix through the tokens.
struct StripTask {
  std::span<const HostRun> runs;
  int64_t state_offset;  // Of the strip's first element in a state, in floats.
  int key_dim;
  int value_dim;
  // The head's results from ConvolutionTask. The values start at the strip's first column.
  const float* queries;
  const float* keys;
  const float* values;
  Rows strengths;  // [rows of the batch, 1]
  Rows decays;     // [rows of the batch, 1]
  Rows out;        // [rows of the batch, up to kStripColumns]
  // While a run's first token is at work, it prefetches as many floats as a strip has, from this
  // far beyond the strip's start. They are a part of the next head's matrix.
  int64_t prefetch_offset;

  const float* zeros;  // [kStripColumns]
  float* strip;        // scratch [key_dim][kStripColumns]
};

}  // namespace kvrelay
