#include "common/model/weight_loader.h"

#include <map>
#include <new>
#include <optional>
#include <utility>

#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/base/status.h"
#include "common/model/calibration/int4_projections.h"
#include "common/model/fill_request.h"
#include "common/model/fingerprint.h"
#include "common/model/planned_decoder.h"
#include "common/model/stored_matrix.h"
#include "common/model/weight_cache.h"

namespace kvrelay {
namespace {

int64_t PredictBytes(const PlannedDecoder& planned, const WeightRequest& request,
                     WeightFormat format) {
  if (request.matrix == nullptr) return CountElements(request) * SizeOf(DType::kF32);
  if (format == WeightFormat::kAsStored) return BytesAsStored(planned, request);
  return QuantizedShape(planned.ShapesOf(request), format).size_bytes();
}

// Fills a decoder's requests one at a time.
class WeightLoader {
 public:
  WeightLoader(const PlannedDecoder& planned, const LoadOptions& options,
               absl::FunctionRef<Backend&(const WeightRequest&)> backend_of)
      : planned_(planned),
        format_(options.weights),
        backend_of_(backend_of),
        cache_(options.cache_folder) {}

  absl::Status FillAll() {
    std::optional<Int4Projections> int4;
    if (format_ == WeightFormat::kInt4) {
      // Each calibrated matrix depends on the whole checkpoint, so all of it is hashed first.
      for (const WeightRequest& request : planned_.plan.requests()) {
        DigestOf(request);
        planned_.source.ReleasePages();
      }
      int4.emplace(planned_, digest_, cache_,
                   [this](const WeightRequest& request, const QuantizedMatrix& matrix) {
                     return OnBackendOf(request, [&](Backend& backend) {
                       return FillRequest(request, matrix, backend);
                     });
                   });
      KVRELAY_RETURN_IF_ERROR(int4->CalibrateUnlessCached());
    }
    for (const WeightRequest& request : planned_.plan.requests()) {
      KVRELAY_RETURN_IF_ERROR(
          FormatOf(request, format_) == WeightFormat::kInt4
              ? int4->Fill(request)
              : OnBackendOf(request, [&](Backend& backend) { return Fill(request, backend); }));
      planned_.source.ReleasePages();
    }
    if (int4) int4_digest_ = int4->DigestOfBytes();
    return planned_.source.CheckUnchanged();
  }

  // Call this after FillAll().
  Fingerprint FingerprintFor(const DecoderConfig& config) const {
    return MakeFingerprint(config, digest_, format_, int4_digest_);
  }

 private:
  absl::Status OnBackendOf(const WeightRequest& request,
                           absl::FunctionRef<absl::Status(Backend&)> fill) const {
    Backend& backend = backend_of_(request);
    try {
      return fill(backend);
    } catch (const std::bad_alloc&) {
      return DoesNotFit(backend);
    }
  }

  // Hashes a request's tensors the first time, and adds them to the digest of the checkpoint.
  const std::string& DigestOf(const WeightRequest& request) {
    std::string& hex = request_digests_[&request];
    if (hex.empty()) {
      WeightsDigest digest = planned_.DigestOf(request);
      hex = digest.Hex();
      digest_.Merge(std::move(digest));
    }
    return hex;
  }

  // Fills a request that needs no calibration.
  absl::Status Fill(const WeightRequest& request, Backend& backend) {
    const WeightFormat format = FormatOf(request, format_);
    return FillRequest(planned_, request, format, backend, cache_,
                       Cat(DigestOf(request), ".", QuantizerName(format)));
  }

  const PlannedDecoder& planned_;
  const WeightFormat format_;
  const absl::FunctionRef<Backend&(const WeightRequest&)> backend_of_;
  WeightCache cache_;
  std::map<const WeightRequest*, std::string> request_digests_;
  WeightsDigest digest_;
  std::string int4_digest_;
};

}  // namespace

absl::StatusOr<LoadedDecoder> LoadDecoder(
    const DecoderConfig& config, const WeightSource& source, const LoadOptions& options,
    absl::FunctionRef<Backend&(const WeightRequest&)> backend_of) {
  const TimePoint start = Clock::now();
  KVRELAY_ASSIGN_OR_RETURN(PlannedDecoder planned, PlanDecoder(config, source));
  WeightLoader loader(planned, options, backend_of);
  KVRELAY_RETURN_IF_ERROR(loader.FillAll());

  ModelSizes sizes(config.num_layers());
  int64_t num_parameters = 0;
  for (const WeightRequest& request : planned.plan.requests()) {
    num_parameters += CountElements(request);
    sizes.Add(request.owner, request.is_expert,
              request.matrix != nullptr ? (*request.matrix)->size_bytes()
                                        : PredictBytes(planned, request, WeightFormat::kAsStored));
  }
  if (config.tied_head && !planned.decoder->config().tied_head) {
    LogWarning("tie_word_embeddings is set, but ", config.names.head, " differs from ",
               config.names.token_embedding, "; using both");
  }
  return LoadedDecoder{.decoder = std::move(planned.decoder),
                       .sizes = std::move(sizes),
                       .num_parameters = num_parameters,
                       .fingerprint = loader.FingerprintFor(config),
                       .load_seconds = ToSeconds(Clock::now() - start)};
}

absl::StatusOr<ModelSizes> MeasureWeights(const DecoderConfig& config, const WeightSource& source,
                                          WeightFormat format) {
  KVRELAY_ASSIGN_OR_RETURN(const PlannedDecoder planned, PlanDecoder(config, source));
  ModelSizes sizes(config.num_layers());
  for (const WeightRequest& request : planned.plan.requests()) {
    sizes.Add(request.owner, request.is_expert,
              PredictBytes(planned, request, FormatOf(request, format)));
  }
  return sizes;
}

absl::Status DoesNotFit(Backend& backend) {
  return Error(absl::StatusCode::kResourceExhausted, "the model does not fit in the memory of ",
               backend.name(), "; free some, or use --weights or ",
               backend.accelerator() ? "--gpu-memory" : "--offload-dir");
}

}  // namespace kvrelay
