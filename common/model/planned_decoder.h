// A decoder that is about to be loaded, and the reading of the tensors that it asks for.
#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "common/model/decoder.h"
#include "common/model/fingerprint.h"
#include "common/model/tensor_names.h"
#include "common/model/weight_plan.h"
#include "common/model/weight_source.h"

namespace kvrelay {

// Consecutive rows of a tensor. Each is an output of a matrix, or an element of a vector.
struct RowRun {
  std::string tensor;
  WeightEncoding encoding;
  int first_row = 0;
  int num_rows = 0;
  int num_cols = 0;
  bool transposed = false;  // See HostMatrix. The run is then the whole tensor.
};

// A decoder without weights, whose requests have been checked against a source.
struct PlannedDecoder {
  // The rows of one of the plan's requests, in the order in which they are stacked.
  std::vector<RowRun> RunsOf(const WeightRequest& request) const;

  // The same without their data and with it, if all are floats.
  std::vector<HostMatrix> ShapesOf(const WeightRequest& request) const;
  std::vector<HostMatrix> Read(const WeightRequest& request) const { return Read(RunsOf(request)); }
  std::vector<HostMatrix> Read(std::span<const RowRun> runs) const;

  WeightsDigest DigestOf(const WeightRequest& request) const;

  const WeightSource& source;
  TensorNames names;
  WeightPlan plan;
  std::unique_ptr<Decoder> decoder;
};

// `source` must outlive the result.
absl::StatusOr<PlannedDecoder> PlanDecoder(DecoderConfig config, const WeightSource& source);

// What LoadOptions::weights means for one request.
WeightFormat FormatOf(const WeightRequest& request, WeightFormat asked);

int64_t CountElements(const WeightRequest& request);

// The elements of `parts`, each plus `offset`.
std::vector<float> JoinVectors(std::span<const HostMatrix> parts, float offset);

// Refuses `matrix`, which was made for `request`, unless f16 held the scale of every block.
absl::Status CheckScales(const WeightRequest& request, const QuantizedMatrix& matrix);

}  // namespace kvrelay
