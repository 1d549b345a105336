// Turning a checkpoint on disk into a Model. docs/models.md lists what is supported.
#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <memory>

#include "common/model/load_options.h"
#include "common/model/model.h"
#include "kernels/backend.h"

namespace kvrelay {

// The folder that holds a checkpoint's config and tokenizer: `path` itself, or the folder that it
// is a file of. Symbolic links are not resolved, because a hub snapshot's files are links to blobs.
absl::StatusOr<std::filesystem::path> ModelFolder(const std::filesystem::path& path);

// `path` is a folder, or a weights file or index beside its config.json. The model keeps no file
// open, and `backend` must outlive it.
absl::StatusOr<std::unique_ptr<Model>> LoadModel(const std::filesystem::path& path,
                                                 Backend& backend, const LoadOptions& options = {});

}  // namespace kvrelay
