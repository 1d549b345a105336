#include "common/model/planned_decoder.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <iterator>
#include <numeric>
#include <utility>

#include "common/base/status.h"
#include "kernels/f16_range.h"

namespace kvrelay {
namespace {

RowRun WholeTensor(const WeightRequest& request, const WantedTensor& wanted,
                   WeightEncoding encoding) {
  const Shape& shape = wanted.shape;
  RowRun run{.tensor = wanted.name,
             .encoding = std::move(encoding),
             .num_rows = static_cast<int>(shape[0]),
             .num_cols = std::reduce(shape.begin() + 1, shape.end(), 1, std::multiplies()),
             .transposed = request.transposed};
  if (request.transposed) std::swap(run.num_rows, run.num_cols);
  return run;
}

HostMatrix ShapeOf(const RowRun& run) {
  return {nullptr, *run.encoding.float_type, run.num_rows, run.num_cols, run.transposed};
}

// Whether f16 held the scale of every block. A scale at f16's very limit counts as out of range.
bool AreScalesInRange(const QuantizedMatrix& matrix) {
  const int block_bytes = matrix.encoding.superblock_bytes();
  for (int64_t offset = 0; offset < matrix.size_bytes(); offset += block_bytes) {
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

std::vector<RowRun> PlannedDecoder::RunsOf(const WeightRequest& request) const {
  std::vector<RowRun> runs, last_runs;
  for (const WantedTensor& wanted : request.tensors) {
    RowRun whole = WholeTensor(request, wanted, names.Info(wanted.name).encoding);
    if (request.alternating_rows == 0 || !runs.empty()) {
      runs.push_back(std::move(whole));
      continue;
    }
    for (int i = 0; i < whole.num_rows / request.alternating_rows; ++i) {
      RowRun& run = (i % 2 == 0 ? runs : last_runs).emplace_back(whole);
      run.first_row = i * request.alternating_rows;
      run.num_rows = request.alternating_rows;
    }
  }
  runs.insert(runs.end(), last_runs.begin(), last_runs.end());
  return runs;
}

std::vector<HostMatrix> PlannedDecoder::ShapesOf(const WeightRequest& request) const {
  std::vector<HostMatrix> parts;
  std::ranges::transform(RunsOf(request), std::back_inserter(parts), ShapeOf);
  return parts;
}

std::vector<HostMatrix> PlannedDecoder::Read(std::span<const RowRun> runs) const {
  std::vector<HostMatrix> parts;
  for (const RowRun& run : runs) {
    HostMatrix& part = parts.emplace_back(ShapeOf(run));
    part.data = names.Read(run.tensor).data() + SizeOf(part.dtype) * run.first_row * run.num_cols;
  }
  return parts;
}

WeightsDigest PlannedDecoder::DigestOf(const WeightRequest& request) const {
  WeightsDigest digest;
  for (const WantedTensor& wanted : request.tensors) {
    digest.Add(wanted.name, names.Info(wanted.name), names.StoredBytes(wanted.name));
  }
  return digest;
}

WeightFormat FormatOf(const WeightRequest& request, WeightFormat asked) {
  if (request.kind == WeightRequest::Kind::kProjection) return asked;
  const bool is_quantized =
      request.kind == WeightRequest::Kind::kTokenTable && asked != WeightFormat::kAsStored;
  return is_quantized ? WeightFormat::kInt8 : WeightFormat::kAsStored;
}

int64_t CountElements(const WeightRequest& request) {
  int64_t count = 0;
  for (const WantedTensor& wanted : request.tensors) {
    count += std::reduce(wanted.shape.begin(), wanted.shape.end(), int64_t{1}, std::multiplies());
  }
  return count;
}

std::vector<float> JoinVectors(std::span<const HostMatrix> parts, float offset) {
  std::vector<float> values;
  for (const HostMatrix& part : parts) {
    const size_t first = values.size(), count = size_t{1} * part.num_rows * part.num_cols;
    values.resize(first + count);
    Convert(part.data, part.dtype, &values[first], DType::kF32, count);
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
               matrix.encoding == kPlainInt4 ? "int4" : "int8", "; leave out --weights");
}

}  // namespace kvrelay
