#include "common/model/fill_request.h"

#include <vector>

#include "common/base/status.h"
#include "common/model/stored_matrix.h"

namespace kvrelay {

absl::Status FillRequest(const PlannedDecoder& planned, const WeightRequest& request,
                         WeightFormat format, Backend& backend, WeightCache& cache,
                         const std::string& cache_name) {
  if (request.matrix != nullptr && format == WeightFormat::kAsStored) {
    KVRELAY_ASSIGN_OR_RETURN(*request.matrix, PackAsStored(planned, request, backend));
    return absl::OkStatus();
  }
  const std::vector<HostMatrix> parts = planned.Read(request);
  if (request.host_vector != nullptr) {
    *request.host_vector = JoinVectors(parts, request.offset);
    return absl::OkStatus();
  }
  if (request.vector != nullptr) {
    *request.vector = backend.Upload(JoinVectors(parts, request.offset));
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
  return FillRequest(request, quantized, backend);
}

absl::Status FillRequest(const WeightRequest& request, const QuantizedMatrix& matrix,
                         Backend& backend) {
  KVRELAY_RETURN_IF_ERROR(CheckScales(request, matrix));
  *request.matrix = backend.PackQuantized(matrix);
  return absl::OkStatus();
}

}  // namespace kvrelay
