#include "common/model/weight_loader.h"

#include <cmath>
#include <map>
#include <new>
#include <optional>
#include <utility>

#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/base/status.h"
#include "common/model/calibration/int4_projections.h"
#include "common/model/check_cuts.h"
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

// The share of a request's weights that the first of `num_ranks` holds.
double ShareOfFirstRank(const WeightRequest& request, int num_ranks) {
  double share = 1;
  for (const std::vector<HeadGroup>* groups : {&request.cut.rows, &request.cut.cols}) {
    int size = 0, held = 0;
    for (const HeadGroup& group : *groups) size += group.size();
    for (const IndexRun run : RunsOfShard(*groups, size, {0, num_ranks})) held += run.count;
    if (size > 0) share = share * held / size;
  }
  return share;
}

using HoldersOf = absl::FunctionRef<std::vector<WeightHolder>(const WeightRequest&)>;

// Fills a decoder's requests one at a time.
class WeightLoader {
 public:
  WeightLoader(const PlannedDecoder& planned, const LoadOptions& options, HoldersOf holders_of)
      : planned_(planned),
        format_(options.weights),
        holders_of_(holders_of),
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
                     return WithHolders(request, [&](auto holders) {
                       return FillRequest(request, matrix, holders);
                     });
                   });
      KVRELAY_RETURN_IF_ERROR(int4->CalibrateUnlessCached());
    }
    for (const WeightRequest& request : planned_.plan.requests()) {
      KVRELAY_RETURN_IF_ERROR(
          FormatOf(request, format_) == WeightFormat::kInt4
              ? int4->Fill(request)
              : WithHolders(request, [&](auto holders) { return Fill(request, holders); }));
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
  absl::Status WithHolders(
      const WeightRequest& request,
      absl::FunctionRef<absl::Status(std::span<const WeightHolder>)> fill) const {
    const std::vector<WeightHolder> holders = holders_of_(request);
    try {
      return fill(holders);
    } catch (const std::bad_alloc&) {
      return DoesNotFit(*holders.front().backend);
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
  absl::Status Fill(const WeightRequest& request, std::span<const WeightHolder> holders) {
    const WeightFormat format = FormatOf(request, format_);
    return FillRequest(planned_, request, format, holders, cache_,
                       Cat(DigestOf(request), ".", QuantizerName(format)));
  }

  const PlannedDecoder& planned_;
  const WeightFormat format_;
  const HoldersOf holders_of_;
  WeightCache cache_;
  std::map<const WeightRequest*, std::string> request_digests_;
  WeightsDigest digest_;
  std::string int4_digest_;
};

absl::StatusOr<LoadedDecoder> LoadPlanned(const DecoderConfig& config, PlannedDecoder& planned,
                                          const LoadOptions& options, HoldersOf holders_of) {
  const TimePoint start = Clock::now();
  WeightLoader loader(planned, options, holders_of);
  KVRELAY_RETURN_IF_ERROR(loader.FillAll());

  ModelSizes sizes(config.num_layers());
  int64_t num_parameters = 0;
  for (const WeightRequest& request : planned.plan.requests()) {
    num_parameters += CountElements(request);
    for (const WeightHolder& holder : holders_of(request)) {
      const WeightRequest& own = *holder.request;
      sizes.Add(own.owner, own.is_expert,
                own.matrix != nullptr ? (*own.matrix)->size_bytes()
                                      : PredictBytes(planned, own, WeightFormat::kAsStored));
    }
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

}  // namespace

absl::StatusOr<LoadedDecoder> LoadDecoder(
    const DecoderConfig& config, const WeightSource& source, const LoadOptions& options,
    absl::FunctionRef<Backend&(const WeightRequest&)> backend_of) {
  KVRELAY_ASSIGN_OR_RETURN(PlannedDecoder planned, PlanDecoder(config, source));
  return LoadPlanned(config, planned, options, [&](const WeightRequest& request) {
    return std::vector<WeightHolder>{{&request, &backend_of(request)}};
  });
}

absl::StatusOr<LoadedRanks> LoadRanks(const DecoderConfig& config, const WeightSource& source,
                                      const LoadOptions& options, std::span<Backend* const> ranks) {
  const int num_ranks = static_cast<int>(ranks.size());
  KVRELAY_ASSIGN_OR_RETURN(PlannedDecoder planned, PlanDecoder(config, source));
  KVRELAY_RETURN_IF_ERROR(CheckCuts(planned, options.weights, num_ranks));

  // A rank's requests are twins of the whole model's, and are known by their first tensor's name.
  LoadedRanks loaded;
  std::vector<WeightPlan> plans(num_ranks);
  std::map<std::string, std::vector<WeightHolder>> holders;
  for (int rank = 0; rank < num_ranks; ++rank) {
    const Shard shard{rank, num_ranks};
    loaded.decoders.push_back(
        std::make_unique<Decoder>(planned.decoder->config().OfRank(shard), plans[rank]));
    for (const WeightRequest& twin : plans[rank].requests()) {
      holders[twin.tensors.front().name].push_back({&twin, ranks[rank], shard});
    }
  }
  const auto holders_of = [&](const WeightRequest& request) {
    return holders.at(request.tensors.front().name);
  };
  KVRELAY_ASSIGN_OR_RETURN(loaded.whole, LoadPlanned(config, planned, options, holders_of));
  return loaded;
}

absl::StatusOr<ModelSizes> MeasureWeights(const DecoderConfig& config, const WeightSource& source,
                                          WeightFormat format, int num_ranks) {
  KVRELAY_ASSIGN_OR_RETURN(const PlannedDecoder planned, PlanDecoder(config, source));
  KVRELAY_RETURN_IF_ERROR(CheckCuts(planned, format, num_ranks));
  ModelSizes sizes(config.num_layers());
  for (const WeightRequest& request : planned.plan.requests()) {
    const auto size_bytes =
        static_cast<double>(PredictBytes(planned, request, FormatOf(request, format)));
    sizes.Add(request.owner, request.is_expert,
              std::llround(size_bytes * ShareOfFirstRank(request, num_ranks)));
  }
  return sizes;
}

absl::Status DoesNotFit(Backend& backend) {
  return Error(absl::StatusCode::kResourceExhausted, "the model does not fit in the memory of ",
               backend.name(), "; free some, or use --weights",
               backend.accelerator() ? ", --tensor-parallel or --gpu-memory" : " or --offload-dir");
}

}  // namespace kvrelay
