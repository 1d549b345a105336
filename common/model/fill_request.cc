#include "common/model/fill_request.h"

#include <utility>
#include <vector>

#include "common/base/status.h"
#include "common/model/stored_matrix.h"

namespace kvrelay {

absl::Status FillRequest(const PlannedDecoder& planned, const WeightRequest& request,
                         WeightFormat format, std::span<const WeightHolder> holders,
                         WeightCache& cache, const std::string& cache_name) {
  if (request.matrix != nullptr && format == WeightFormat::kAsStored) {
    return PackAsStored(planned, request, holders);
  }
  const std::vector<HostMatrix> parts = planned.Read(request);
  if (request.matrix == nullptr) {
    PutVector(request, JoinVectors(parts, request.offset), holders);
    return absl::OkStatus();
  }
  QuantizedMatrix quantized = QuantizedShape(parts, format);
  std::vector<std::byte> bytes(quantized.size_bytes());
  KVRELAY_RETURN_IF_ERROR(cache.Get(cache_name, bytes, [&] {
    Quantize(parts, format, bytes.data());
    planned.source.ReleasePages();
    // Without this check the cache could keep new weights under the digest of the old ones, and
    // serve them at every later start.
    return planned.source.CheckUnchanged();
  }));
  quantized.data = bytes.data();
  return FillRequest(request, quantized, holders);
}

absl::Status FillRequest(const WeightRequest& request, const QuantizedMatrix& matrix,
                         std::span<const WeightHolder> holders) {
  KVRELAY_RETURN_IF_ERROR(CheckScales(request, matrix));
  MatrixFiller filler(request, holders);
  filler.Add(matrix);
  std::move(filler).Finish();
  return absl::OkStatus();
}

}  // namespace kvrelay
