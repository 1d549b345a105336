#include "common/model/calibration/int4_projections.h"

#include <absl/strings/str_format.h>
#include <xxhash.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "common/base/resource_limits.h"
#include "common/base/status.h"

namespace kvrelay {
namespace {

// The results depend on all that the model's KV depends on, and on what else shapes its text.
std::string CalibrationKey(const DecoderConfig& config, const WeightsDigest& digest) {
  const Fingerprint fingerprint = MakeFingerprint(config, digest, WeightFormat::kInt4);
  std::string text = absl::StrFormat("bos=%d context=%d logit_cap=%.9g", config.bos_token,
                                     config.max_context, config.logit_cap);
  if (config.logit_scale != 1)
    absl::StrAppendFormat(&text, " logit_scale=%.9g", config.logit_scale);
  for (const auto& [name, field] : kFingerprintFields) text += "\n" + fingerprint.*field;
  const XXH128_hash_t hash = XXH3_128bits(text.data(), text.size());
  return absl::StrFormat("%016x%016x.%s", hash.high64, hash.low64, fingerprint.quantization);
}

}  // namespace

Int4Projections::Int4Projections(const PlannedDecoder& planned, const WeightsDigest& digest,
                                 WeightCache& cache, Pack pack)
    : planned_(planned),
      files_{cache, CalibrationKey(planned.decoder->config(), digest)},
      pack_(std::move(pack)) {
  for (const WeightRequest& request : planned_.plan.requests()) {
    if (request.kind == WeightRequest::Kind::kProjection)
      requests_[files_.NameOf(request)] = &request;
  }
}

absl::Status Int4Projections::CalibrateUnlessCached() {
  if (IsCached()) return absl::OkStatus();
  const std::shared_ptr<void> lock = files_.cache.Lock(files_.key);
  return IsCached() ? absl::OkStatus() : RunCalibration(/*leaves_cached=*/true);
}

absl::Status Int4Projections::Fill(const WeightRequest& request) {
  const std::string name = files_.NameOf(request);
  if (hashes_.contains(name)) return absl::OkStatus();
  QuantizedMatrix matrix = QuantizedShape(planned_.ShapesOf(request), WeightFormat::kInt4);
  std::vector<std::byte> bytes(matrix.size_bytes());
  matrix.data = bytes.data();
  if (files_.cache.Read(name, bytes)) return Take(request, matrix);
  const std::shared_ptr<void> lock = files_.cache.Lock(files_.key);
  return RunCalibration(/*leaves_cached=*/false);
}

std::string Int4Projections::DigestOfBytes() const {
  uint64_t digest = 0;
  for (const auto& [name, hash] : hashes_)
    digest = XXH3_64bits_withSeed(&hash, sizeof hash, digest);
  return absl::StrFormat("%08x", digest >> 32);
}

bool Int4Projections::IsCached() const {
  return std::ranges::all_of(requests_,
                             [&](const auto& entry) { return files_.cache.Has(entry.first); });
}

absl::Status Int4Projections::RunCalibration(bool leaves_cached) {
  const ResourceLimits limits = DetectResourceLimits();
  int64_t size_bytes = 0;
  for (const auto& [name, request] : requests_) {
    size_bytes += QuantizedShape(planned_.ShapesOf(*request), WeightFormat::kInt4).size_bytes();
  }
  // A model that is meant for a GPU or for --offload-dir may be too large for the host's memory.
  CalibrationFiles files = files_;
  if (size_bytes > limits.memory_bytes / 2 && !files.cache.folder().empty()) {
    files.spill_folder = files.cache.folder() / (files.key + ".rough");
  }
  // The worker serves nothing yet, and others that share the machine wait for this result, so it
  // takes every processor that it may use.
  return Calibrate(planned_.decoder->config(), planned_.source, {.num_threads = limits.num_cpus},
                   files, [&](const WeightRequest& twin, const QuantizedMatrix& matrix) {
                     // Calibration has a decoder of its own, with requests of the same names.
                     const std::string name = files_.NameOf(twin);
                     if (hashes_.contains(name)) return absl::OkStatus();
                     if (leaves_cached && files_.cache.Has(name)) return absl::OkStatus();
                     return Take(*requests_.at(name), matrix);
                   });
}

absl::Status Int4Projections::Take(const WeightRequest& request, const QuantizedMatrix& matrix) {
  hashes_[files_.NameOf(request)] = XXH3_64bits(matrix.data, matrix.size_bytes());
  return pack_(request, matrix);
}

}  // namespace kvrelay
