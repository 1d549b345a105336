// Turning a checkpoint on disk into a Model. docs/models.md lists what is supported.
#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <functional>
#include <memory>

#include "common/model/config.h"
#include "common/model/load_options.h"
#include "common/model/model.h"
#include "kernels/backend.h"

namespace kvrelay {

// The folder that holds a checkpoint's config and tokenizer: `path` itself, or the folder that it
// is a file of. Symbolic links are not resolved, because a hub snapshot's files are links to blobs.
absl::StatusOr<std::filesystem::path> ModelFolder(const std::filesystem::path& path);

// What is known of a model before it is loaded.
struct ModelOutline {
  DecoderConfig config;
  ModelSizes sizes;
};

// Checks what LoadModel() does, and loads no weight.
absl::StatusOr<ModelOutline> MeasureModel(const std::filesystem::path& path,
                                          const LoadOptions& options);

// Decides on a split before any weight is loaded. If it gives the host every layer, the model is
// not split: all of it is on the host.
using SplitChooser =
    std::function<absl::StatusOr<LayerSplit>(const DecoderConfig&, const ModelSizes&)>;

// `path` is a folder, or a weights file or index beside its config.json. The model keeps no file
// open, and `backend` must outlive it.
absl::StatusOr<std::unique_ptr<Model>> LoadModel(const std::filesystem::path& path,
                                                 Backend& backend, const LoadOptions& options = {},
                                                 const SplitChooser& choose_split = {});

}  // namespace kvrelay
