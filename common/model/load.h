// Opens a model's files. docs/models.md lists what is supported, and LoadModel() in
// common/runtime/model_loader.h takes the next step.
#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <memory>

#include "common/model/config.h"
#include "common/model/load_options.h"
#include "common/model/model_sizes.h"
#include "common/model/weight_source.h"

namespace kvrelay {

// The config and the tokenizer of the model at `path`, which OpenModel() describes. Symbolic links
// are not resolved, because a hub snapshot's files are links to blobs.
absl::StatusOr<ModelFiles> OpenModelFiles(const std::filesystem::path& path);

// A model whose tensors have been checked against its config and measured, but not loaded.
struct StoredModel {
  std::filesystem::path path;
  std::shared_ptr<WeightSource> weights;
  DecoderConfig config;
  ModelSizes sizes;
  bool is_quantized = false;  // Once it is loaded: as it is stored, or by LoadOptions::weights.

  // Whether any tensor is stored in BF16, and whether any is stored quantised.
  bool HasBf16Weights() const;
  bool HasQuantizedWeights() const;
};

// `path` is a folder, a GGUF file, or another weights file or index beside its config.json.
absl::StatusOr<StoredModel> OpenModel(const std::filesystem::path& path,
                                      const LoadOptions& options);

// What the first of `num_ranks` holds of a model, which is more than any other does. This is for
// planning its memory, and cannot be loaded. Fails if the model cannot be cut that way.
absl::StatusOr<StoredModel> FirstRankOf(const StoredModel& model, const LoadOptions& options,
                                        int num_ranks);

}  // namespace kvrelay
