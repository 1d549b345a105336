// A decoder's weights, as a back end holds them.
#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "common/model/checkpoint.h"
#include "common/model/config.h"
#include "common/model/fingerprint.h"
#include "common/model/load_options.h"
#include "common/model/split.h"
#include "kernels/backend.h"

namespace kvrelay {

// In all of these, what an architecture lacks is null.

inline const float* DataOrNull(const std::unique_ptr<Buffer>& buffer) {
  return buffer ? buffer->data() : nullptr;
}

struct LinearWeights {
  std::unique_ptr<Matrix> matrix;
  std::unique_ptr<Buffer> bias;

  Linear View() const { return {*matrix, DataOrNull(bias)}; }
};

struct NormWeights {
  int size = 0;
  std::unique_ptr<Buffer> weight;
  std::unique_ptr<Buffer> bias;
  bool per_group = false;  // as in Norm

  Norm View(const DecoderConfig& config) const {
    return {config.norm,
            static_cast<float>(config.norm_epsilon),
            size,
            weight->data(),
            DataOrNull(bias),
            per_group};
  }
};

struct LayerWeights {
  NormWeights attention_norm;
  LinearWeights qkv;  // queries, keys, values
  NormWeights query_norm;
  NormWeights key_norm;
  LinearWeights attention_out;
  NormWeights attention_out_norm;
  NormWeights mlp_norm;
  LinearWeights mlp_in;  // gate, up
  LinearWeights mlp_out;
  NormWeights mlp_out_norm;
};

struct DecoderWeights {
  std::unique_ptr<Matrix> token_embedding;
  std::unique_ptr<Matrix> position_embedding;
  std::vector<LayerWeights> layers;
  NormWeights final_norm;
  std::unique_ptr<Matrix> head;  // null if the token embedding serves
  std::unique_ptr<Buffer> head_bias;

  LayerSplit split;
  bool has_inputs_on_host = false;  // the two embeddings

  double load_seconds = 0;
  int64_t num_parameters = 0;
  int64_t host_bytes = 0;  // the part of the next that `split` put on the host
  int64_t size_bytes = 0;
  WeightFormat format = WeightFormat::kAsStored;
  WeightsDigest digest;  // of the weights as stored
};

// Checks that `checkpoint` has exactly the tensors that `config` calls for, and only then copies
// them to `backend` and the host of `split`.
absl::StatusOr<DecoderWeights> LoadWeights(const DecoderConfig& config,
                                           const Checkpoint& checkpoint, Backend& backend,
                                           const LoadOptions& options, const LayerSplit& split);

// Makes the same check, and copies nothing.
absl::StatusOr<ModelSizes> MeasureWeights(const DecoderConfig& config, const Checkpoint& checkpoint,
                                          WeightFormat format);

// What to report if `backend` throws std::bad_alloc.
absl::Status DoesNotFit(Backend& backend);

}  // namespace kvrelay
