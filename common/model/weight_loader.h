// Copies a decoder's weights from a WeightSource to back ends, quantising them if asked to.
#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "common/format/fingerprint.h"
#include "common/model/config.h"
#include "common/model/decoder.h"
#include "common/model/load_options.h"
#include "common/model/model_sizes.h"
#include "common/model/weight_source.h"
#include "kernels/backend.h"

namespace kvrelay {

struct LoadedDecoder {
  std::unique_ptr<Decoder> decoder;
  ModelSizes sizes = ModelSizes();  // As the back ends hold the weights, padding included.
  int64_t num_parameters = 0;
  Fingerprint fingerprint;
  double load_seconds = 0;
};

// Checks that `source` has exactly the tensors that `config` calls for, and only then loads them.
// Only a source that has no quantised tensors may be quantised further.
// `backend_of` maps each request to the back end that is to hold its weights.
absl::StatusOr<LoadedDecoder> LoadDecoder(
    const DecoderConfig& config, const WeightSource& source, const LoadOptions& options,
    absl::FunctionRef<Backend&(const WeightRequest&)> backend_of);

// The same for a model that is cut among ranks, whose back ends each get only their shard. The
// checkpoint is read and quantised once, so the fingerprint is the same for any number of ranks.
struct LoadedRanks {
  LoadedDecoder
      whole;  // Its decoder has no weights, and its sizes are those of all ranks together.
  std::vector<std::unique_ptr<Decoder>> decoders;  // [rank]
};
absl::StatusOr<LoadedRanks> LoadRanks(const DecoderConfig& config, const WeightSource& source,
                                      const LoadOptions& options, std::span<Backend* const> ranks);

// Makes the same checks, and loads nothing. The sizes are those of the first rank, and leave out a
// back end's padding.
absl::StatusOr<ModelSizes> MeasureWeights(const DecoderConfig& config, const WeightSource& source,
                                          WeightFormat format, int num_ranks = 1);

// The error to report if `backend` throws std::bad_alloc while a model is loaded.
absl::Status DoesNotFit(Backend& backend);

}  // namespace kvrelay
