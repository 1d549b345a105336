#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <memory>
#include <vector>

#include "common/base/model_files.h"
#include "common/format/gguf/header.h"
#include "common/format/mapped_file.h"
#include "common/model/config.h"
#include "common/model/weight_source.h"

namespace kvrelay::gguf {

// A model in one GGUF file, or in a split set of them.
struct MappedModel {
  // `path` may be any file of a set.
  static absl::StatusOr<std::shared_ptr<const MappedModel>> Open(const std::filesystem::path& path);

  std::vector<MappedFile> files;
  Header header;  // Of the whole set.
};

// The files of transformers that `header` stands for, which it must outlive unless `owner` holds
// it. Messages call the model `path`.
ModelFiles FilesOf(const std::filesystem::path& path, const Header& header,
                   const std::shared_ptr<const void>& owner = nullptr);

// The model's weights. `config` is what FilesOf() describes, and is changed as MapTensors() says.
absl::StatusOr<std::unique_ptr<WeightSource>> OpenWeights(std::shared_ptr<const MappedModel> model,
                                                          DecoderConfig& config);

}  // namespace kvrelay::gguf
