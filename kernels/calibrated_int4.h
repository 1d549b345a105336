// Chooses int4 weights that keep a matrix's outputs accurate on the inputs that it really gets.
//
// The method is GPTQ (Frantar et al., 2022). The weights of an output are rounded one at a time,
// and each rounding error is made up for by the weights that are still to be rounded, as far as
// their inputs are correlated with its input. The result has the layout of quantized.h.
//
// All arithmetic here is IEEE addition, multiplication, division and square root in a fixed order,
// so it gives the same bytes on every machine.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "kernels/quantize.h"

namespace kvrelay {

// Changes whenever a model's int4 projections would get other bytes, whether from this file, from
// common/model/calibration or from the arithmetic of the CPU back end that calibration runs on.
inline constexpr int kCalibratedInt4Version = 3;
static_assert(kQuantizerVersion == 1, "calibration uses Quantize(), so change this version too");

// Consecutive inputs of a matrix, among which errors are compensated. It begins at a block.
struct InputGroup {
  int first = 0;
  int count = 0;
};

// Cuts a matrix's inputs into groups. The work for each weight grows with the size of its group, so
// a bound on that size keeps the cost of a model linear in its number of weights.
std::vector<InputGroup> GroupInputs(int num_inputs);

// How to round the weights of one group, for any output. It pads the group to whole blocks.
struct RoundingPlan {
  // The group's inputs, counted from its first, in the order of rounding: a block at a time.
  std::vector<int> order;
  // The cost of a squared error at each step, after later steps have made up for what they can.
  std::vector<float> costs;
  // [step][earlier step]: the share of the earlier step's error that is added to a step's weight.
  std::vector<float> feedback;
};

// `moments` is [num_inputs, num_inputs]: the sum over sample rows x of x[i] * x[j]. Only j <= i is
// read. If they are all zero or any is not finite, the plan treats the inputs as equal and
// unrelated.
RoundingPlan PlanRounding(std::span<const float> moments, int num_inputs);

// Writes one panel of the stacked rows of `parts` to its place in `matrix`, which has room for
// QuantizedShape(parts, kInt4). `plans` has a plan for each of GroupInputs(). Different panels may
// be quantised on different threads.
void QuantizeCalibratedPanel(std::span<const HostMatrix> parts, std::span<const RoundingPlan> plans,
                             int index, std::byte* matrix);

}  // namespace kvrelay
