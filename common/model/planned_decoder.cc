#include "common/model/planned_decoder.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <utility>

#include "common/base/status.h"
#include "kernels/f16_range.h"

namespace kvrelay {
namespace {

// The shape and type of one of a request's tensors, without data. A vector is a single column.
HostMatrix HostMatrixOf(const WeightRequest& request, const TensorInfo& info) {
  HostMatrix matrix{
      .dtype = *info.encoding.float_type,
      .num_rows = static_cast<int>(info.shape[0]),
      .num_cols = std::reduce(info.shape.begin() + 1, info.shape.end(), 1, std::multiplies()),
      .transposed = request.transposed};
  if (request.transposed) std::swap(matrix.num_rows, matrix.num_cols);
  return matrix;
}

// Cuts and orders `parts` as WeightRequest::alternating_rows says. They need not have data.
std::vector<HostMatrix> InStackOrder(const WeightRequest& request, std::vector<HostMatrix> parts) {
  if (request.alternating_rows == 0) return parts;
  const HostMatrix both = parts.front();
  const int64_t run_bytes = SizeOf(both.dtype) * request.alternating_rows * both.num_cols;
  std::vector<HostMatrix> front, back;
  for (int i = 0; i < both.num_rows / request.alternating_rows; ++i) {
    HostMatrix& run = (i % 2 == 0 ? front : back).emplace_back(both);
    run.num_rows = request.alternating_rows;
    if (both.data != nullptr) run.data = static_cast<const char*>(both.data) + i * run_bytes;
  }
  front.insert(front.end(), parts.begin() + 1, parts.end());
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

// Whether f16 held the scale of every block. A scale at f16's very limit counts as out of range.
bool AreScalesInRange(const QuantizedMatrix& matrix) {
  for (int64_t offset = 0; offset < matrix.size_bytes(); offset += BlockBytes(matrix.format)) {
    float scales[kBlockOutputs];
    Convert(matrix.data + offset, DType::kF16, scales, DType::kF32, kBlockOutputs);
    if (!std::ranges::all_of(scales, [](float scale) { return std::abs(scale) < kLargestF16; })) {
      return false;
    }
  }
  return true;
}

}  // namespace

absl::StatusOr<PlannedDecoder> PlanDecoder(DecoderConfig config, const WeightSource& source) {
  KVRELAY_ASSIGN_OR_RETURN(TensorNames names, TensorNames::Find(source, config.names));
  config.tied_head = config.tied_head && names.TieHead(config.names);
  WeightPlan plan;
  auto decoder = std::make_unique<Decoder>(std::move(config), plan);
  KVRELAY_RETURN_IF_ERROR(names.CheckAgainst(plan));
  return PlannedDecoder{source, std::move(names), std::move(plan), std::move(decoder)};
}

std::vector<HostMatrix> PlannedDecoder::ShapesOf(const WeightRequest& request) const {
  std::vector<HostMatrix> parts;
  for (const WantedTensor& wanted : request.tensors) {
    parts.push_back(HostMatrixOf(request, names.Info(wanted.name)));
  }
  return InStackOrder(request, std::move(parts));
}

std::vector<HostMatrix> PlannedDecoder::Read(const WeightRequest& request) const {
  std::vector<HostMatrix> parts;
  for (const WantedTensor& wanted : request.tensors) {
    parts.push_back(HostMatrixOf(request, names.Info(wanted.name)));
    parts.back().data = names.Read(wanted.name).data();
  }
  return InStackOrder(request, std::move(parts));
}

WeightsDigest PlannedDecoder::DigestOf(const WeightRequest& request) const {
  WeightsDigest digest;
  for (const WantedTensor& wanted : request.tensors) {
    digest.Add(wanted.name, names.Info(wanted.name), names.Read(wanted.name));
  }
  return digest;
}

WeightFormat FormatOf(const WeightRequest& request, WeightFormat asked) {
  if (request.kind == WeightRequest::Kind::kProjection) return asked;
  const bool is_quantized =
      request.kind == WeightRequest::Kind::kTokenTable && asked != WeightFormat::kAsStored;
  return is_quantized ? WeightFormat::kInt8 : WeightFormat::kAsStored;
}

int64_t CountElements(std::span<const HostMatrix> parts) {
  int64_t count = 0;
  for (const HostMatrix& part : parts) count += int64_t{part.num_rows} * part.num_cols;
  return count;
}

std::vector<float> JoinVectors(std::span<const HostMatrix> parts, float offset) {
  std::vector<float> values(CountElements(parts));
  float* next = values.data();
  for (const HostMatrix& part : parts) {
    const int64_t count = CountElements({&part, 1});
    Convert(part.data, part.dtype, next, DType::kF32, count);
    next += count;
  }
  if (offset != 0) {
    for (float& value : values) value += offset;
  }
  return values;
}

absl::Status CheckScales(const WeightRequest& request, const QuantizedMatrix& matrix) {
  if (AreScalesInRange(matrix)) return absl::OkStatus();
  return Error(absl::StatusCode::kOutOfRange, "cannot quantise ", request.tensors[0].name,
               request.tensors.size() > 1 ? " and the tensors stacked with it" : "",
               ": a weight is not finite, or too large for the f16 scales of ",
               NameOf(matrix.format), "; leave out --weights");
}

}  // namespace kvrelay
