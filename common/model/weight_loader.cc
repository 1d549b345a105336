#include "common/model/weight_loader.h"

#include <algorithm>
#include <cmath>
#include <new>
#include <utility>

#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/base/status.h"
#include "common/model/fingerprint.h"
#include "common/model/tensor_names.h"
#include "common/model/weight_cache.h"
#include "kernels/f16_range.h"

namespace kvrelay {
namespace {

// A decoder without weights, whose requests have been checked against a source.
struct PlannedDecoder {
  TensorNames names;
  WeightPlan plan;
  std::unique_ptr<Decoder> decoder;
};

absl::StatusOr<PlannedDecoder> PlanDecoder(DecoderConfig config, const WeightSource& source) {
  KVRELAY_ASSIGN_OR_RETURN(TensorNames names, TensorNames::Find(source, config.names));
  config.tied_head = config.tied_head && names.TieHead(config.names);
  WeightPlan plan;
  auto decoder = std::make_unique<Decoder>(std::move(config), plan);
  KVRELAY_RETURN_IF_ERROR(names.CheckAgainst(plan));
  return PlannedDecoder{std::move(names), std::move(plan), std::move(decoder)};
}

// What LoadOptions::weights means for one request.
WeightFormat FormatOf(const WeightRequest& request, WeightFormat asked) {
  if (request.kind == WeightRequest::Kind::kProjection) return asked;
  const bool is_quantized =
      request.kind == WeightRequest::Kind::kTokenTable && asked != WeightFormat::kAsStored;
  return is_quantized ? WeightFormat::kInt8 : WeightFormat::kAsStored;
}

// The shape and type of one of a request's tensors, without data. A vector is a single column.
HostMatrix HostMatrixOf(const WeightRequest& request, const TensorInfo& info) {
  HostMatrix matrix{.dtype = *info.encoding.float_type,
                    .num_rows = static_cast<int>(info.shape[0]),
                    .num_cols = info.shape.size() > 1 ? static_cast<int>(info.shape[1]) : 1,
                    .transposed = request.transposed};
  if (request.transposed) std::swap(matrix.num_rows, matrix.num_cols);
  return matrix;
}

int64_t CountElements(std::span<const HostMatrix> parts) {
  int64_t count = 0;
  for (const HostMatrix& part : parts) count += int64_t{part.num_rows} * part.num_cols;
  return count;
}

// Vectors are held as f32, and so are matrices whose parts differ in type.
int64_t PredictBytes(const WeightRequest& request, std::span<const HostMatrix> parts,
                     WeightFormat format) {
  if (format != WeightFormat::kAsStored) return QuantizedShape(parts, format).size_bytes();
  const auto has_first_type = [&](const HostMatrix& part) { return part.dtype == parts[0].dtype; };
  const bool keeps_type = request.matrix != nullptr && std::ranges::all_of(parts, has_first_type);
  return CountElements(parts) * SizeOf(keeps_type ? parts[0].dtype : DType::kF32);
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

std::vector<float> JoinVectors(std::span<const HostMatrix> parts, float offset) {
  std::vector<float> values(CountElements(parts));
  float* next = values.data();
  for (const HostMatrix& part : parts) {
    Convert(part.data, part.dtype, next, DType::kF32, part.num_rows);
    next += part.num_rows;
  }
  if (offset != 0) {
    for (float& value : values) value += offset;
  }
  return values;
}

// Fills requests one at a time, and keeps the totals.
class WeightLoader {
 public:
  WeightLoader(const WeightSource& source, const TensorNames& names, const LoadOptions& options)
      : source_(source), names_(names), format_(options.weights), cache_(options.cache_folder) {}

  // Returns the bytes that the result takes on `backend`.
  absl::StatusOr<int64_t> Fill(const WeightRequest& request, Backend& backend) {
    WeightsDigest digest;
    std::vector<HostMatrix> parts;
    for (const WantedTensor& wanted : request.tensors) {
      const std::string& name = names_.InSource(wanted.name);
      const TensorInfo info = source_.Info(name);
      const std::string_view bytes = source_.ReadRows(name, 0, info.num_rows());
      digest.Add(wanted.name, info, bytes);
      parts.push_back(HostMatrixOf(request, info));
      parts.back().data = bytes.data();
    }

    const WeightFormat format = FormatOf(request, format_);
    if (request.vector != nullptr) {
      *request.vector = backend.Upload(JoinVectors(parts, request.offset));
    } else if (format == WeightFormat::kAsStored) {
      *request.matrix = backend.PackMatrix(parts);
    } else {
      KVRELAY_ASSIGN_OR_RETURN(*request.matrix,
                               PackQuantized(request, parts, format, digest, backend));
    }
    digest_.Merge(std::move(digest));
    num_parameters_ += CountElements(parts);
    return request.matrix != nullptr ? (*request.matrix)->size_bytes()
                                     : PredictBytes(request, parts, format);
  }

  const WeightsDigest& digest() const { return digest_; }
  int64_t num_parameters() const { return num_parameters_; }

 private:
  // `digest` is that of `parts`, and names the result in the cache.
  absl::StatusOr<std::unique_ptr<Matrix>> PackQuantized(const WeightRequest& request,
                                                        std::span<const HostMatrix> parts,
                                                        WeightFormat format,
                                                        const WeightsDigest& digest,
                                                        Backend& backend) {
    QuantizedMatrix quantized = QuantizedShape(parts, format);
    std::vector<std::byte> bytes(quantized.size_bytes());
    const std::string name = Cat(digest.Hex(), ".", NameOf(format), "-v", kQuantizerVersion);
    KVRELAY_RETURN_IF_ERROR(cache_.Get(name, bytes, [&] {
      Quantize(parts, format, bytes.data());
      // Without this check the cache could keep new weights under the digest of the old ones, and
      // serve them at every later start.
      return source_.CheckUnchanged();
    }));
    quantized.data = bytes.data();
    if (!AreScalesInRange(quantized)) {
      return Error(absl::StatusCode::kOutOfRange, "cannot quantise ", request.tensors[0].name,
                   parts.size() > 1 ? " and the tensors stacked with it" : "",
                   ": a weight is not finite, or too large for the f16 scales of ", NameOf(format),
                   "; leave out --weights");
    }
    return backend.PackQuantized(quantized);
  }

  const WeightSource& source_;
  const TensorNames& names_;
  const WeightFormat format_;
  WeightCache cache_;
  WeightsDigest digest_;
  int64_t num_parameters_ = 0;
};

}  // namespace

absl::StatusOr<LoadedDecoder> LoadDecoder(const DecoderConfig& config, const WeightSource& source,
                                          const LoadOptions& options,
                                          absl::FunctionRef<Backend&(int owner)> backend_of) {
  const TimePoint start = Clock::now();
  KVRELAY_ASSIGN_OR_RETURN(PlannedDecoder planned, PlanDecoder(config, source));
  WeightLoader loader(source, planned.names, options);
  ModelSizes sizes{.layer_bytes = std::vector<int64_t>(config.num_layers())};
  for (const WeightRequest& request : planned.plan.requests()) {
    Backend& backend = backend_of(request.owner);
    try {
      KVRELAY_ASSIGN_OR_RETURN(const int64_t size_bytes, loader.Fill(request, backend));
      sizes.BytesOf(request.owner) += size_bytes;
    } catch (const std::bad_alloc&) {
      return DoesNotFit(backend);
    }
    source.ReleasePages();
  }
  KVRELAY_RETURN_IF_ERROR(source.CheckUnchanged());
  if (config.tied_head && !planned.decoder->config().tied_head) {
    LogWarning("tie_word_embeddings is set, but ", config.names.head, " differs from ",
               config.names.token_embedding, "; using both");
  }
  return LoadedDecoder{.decoder = std::move(planned.decoder),
                       .sizes = std::move(sizes),
                       .num_parameters = loader.num_parameters(),
                       .fingerprint = MakeFingerprint(config, loader.digest(), options.weights),
                       .load_seconds = ToSeconds(Clock::now() - start)};
}

absl::StatusOr<ModelSizes> MeasureWeights(const DecoderConfig& config, const WeightSource& source,
                                          WeightFormat format) {
  KVRELAY_ASSIGN_OR_RETURN(const PlannedDecoder planned, PlanDecoder(config, source));
  ModelSizes sizes{.layer_bytes = std::vector<int64_t>(config.num_layers())};
  for (const WeightRequest& request : planned.plan.requests()) {
    std::vector<HostMatrix> parts;
    for (const WantedTensor& wanted : request.tensors) {
      parts.push_back(HostMatrixOf(request, source.Info(planned.names.InSource(wanted.name))));
    }
    sizes.BytesOf(request.owner) += PredictBytes(request, parts, FormatOf(request, format));
  }
  return sizes;
}

absl::Status DoesNotFit(Backend& backend) {
  return Error(absl::StatusCode::kResourceExhausted, "the model does not fit in the memory of ",
               backend.name(), "; free some, or use --weights or ",
               backend.accelerator() ? "--gpu-memory" : "--offload-dir");
}

}  // namespace kvrelay
