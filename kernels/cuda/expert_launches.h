// The kernels of a mixture of experts. Their arguments depend only on the number of rows, so a
// replayed graph routes afresh. All pointers are to device memory.
#pragma once

#include "kernels/cuda/launches.h"
#include "kernels/expert_mixer.h"

namespace kvrelay::cuda {

// A choice is one row's use of one expert. Row r has the choices from r * num_active on, in the
// order of their scores.
struct ExpertChoices {
  Routing routing;
  int num_rows = 0;
  int32_t* experts = nullptr;  // [choice]
  float* weights = nullptr;    // [choice]
  int32_t* counts = nullptr;   // [expert]
  int32_t* lists = nullptr;    // [expert][num_rows], the first counts[expert] of which are its own
};

// Fills `choices` from `scores`. `scales` is ExpertLayer's.
void LaunchRouting(Rows scores, Rows scales, const ExpertChoices& choices, const Stream& stream);

// One matrix of each expert of a layer.
struct ExpertMatrices {
  MatrixView shape;        // Of the first, or of its first part.
  bool has_slices = true;  // Whether one kernel on the tensor cores can read them all.
  int num_parts = 1;       // The most of any StackedMatrix. Others are padded with empty views.
  const MatrixView* views = nullptr;  // [expert][part]
  Rows bias;                          // Absent, or with a row for each expert.
  bool is_interleaved = false;        // If so, the even outputs are written before the odd ones.
};

// Multiplies each choice's input by its expert's matrix. `x` has a row for each choice, or for each
// row of the batch. It is InputsFor() the matrices, but in f32 if they lack slices. `out` has a row
// for each choice, and is of any float type.
void LaunchExpertProducts(const ExpertChoices& choices, Rows x, const ExpertMatrices& matrices,
                          Rows out, const Stream& stream);

// Writes each row's weighted sum of `results`, which has a row for each choice. Both tensors
// may be of any float type.
void LaunchExpertSum(const ExpertChoices& choices, Rows results, Rows out, const Stream& stream);

}  // namespace kvrelay::cuda
