// A decoder that is about to be loaded, and the reading of the tensors that it asks for.
#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "common/model/decoder.h"
#include "common/model/fingerprint.h"
#include "common/model/tensor_names.h"
#include "common/model/weight_plan.h"
#include "common/model/weight_source.h"

namespace kvrelay {

// A decoder without weights, whose requests have been checked against a source.
struct PlannedDecoder {
  // The tensors of one of the plan's requests, without their data and with it. A vector is a single
  // column.
  std::vector<HostMatrix> ShapesOf(const WeightRequest& request) const;
  std::vector<HostMatrix> Read(const WeightRequest& request) const;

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

int64_t CountElements(std::span<const HostMatrix> parts);

// The elements of `parts`, each plus `offset`.
std::vector<float> JoinVectors(std::span<const HostMatrix> parts, float offset);

// Refuses `matrix`, which was made for `request`, unless f16 held the scale of every block.
absl::Status CheckScales(const WeightRequest& request, const QuantizedMatrix& matrix);

}  // namespace kvrelay
