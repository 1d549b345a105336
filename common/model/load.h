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

// The folder that holds a checkpoint's config and tokenizer: `path` itself, or its parent if it is
// a file. Symbolic links are not resolved, because a hub snapshot's files are links to blobs.
absl::StatusOr<std::filesystem::path> ModelFolder(const std::filesystem::path& path);

// A model whose tensors have been checked against its config and measured, but not loaded.
struct StoredModel {
  std::filesystem::path path;
  std::unique_ptr<WeightSource> weights;
  DecoderConfig config;
  ModelSizes sizes;
};

// `path` is a folder, or a weights file or index beside its config.json.
absl::StatusOr<StoredModel> OpenModel(const std::filesystem::path& path,
                                      const LoadOptions& options);

}  // namespace kvrelay
