// Turning a checkpoint on disk into a Model. docs/models.md lists what is supported.
#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <memory>

#include "common/model/checkpoint.h"
#include "common/model/config.h"
#include "common/model/load_options.h"
#include "common/model/model.h"
#include "kernels/backend.h"

namespace kvrelay {

// The folder that holds a checkpoint's config and tokenizer: `path` itself, or the folder that it
// is a file of. Symbolic links are not resolved, because a hub snapshot's files are links to blobs.
absl::StatusOr<std::filesystem::path> ModelFolder(const std::filesystem::path& path);

// A model's files, opened and measured, with no weight loaded.
struct StoredModel {
  std::filesystem::path path;
  Checkpoint checkpoint;
  DecoderConfig config;
  ModelSizes sizes;
};

// `path` is a folder, or a weights file or index beside its config.json.
absl::StatusOr<StoredModel> OpenModel(const std::filesystem::path& path,
                                      const LoadOptions& options);

// The model keeps no file open, and `backend` must outlive it. If `split` gives the host every
// layer, the model is not split: all of it is on the host.
absl::StatusOr<std::unique_ptr<Model>> LoadModel(StoredModel stored, Backend& backend,
                                                 const LoadOptions& options,
                                                 const LayerSplit& split = {});

// Opens and loads.
absl::StatusOr<std::unique_ptr<Model>> LoadModel(const std::filesystem::path& path,
                                                 Backend& backend, const LoadOptions& options = {},
                                                 const LayerSplit& split = {});

}  // namespace kvrelay
