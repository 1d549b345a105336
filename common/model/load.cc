#include "common/model/load.h"

#include <algorithm>
#include <new>
#include <utility>

#include "common/base/file.h"
#include "common/base/status.h"
#include "common/model/checkpoint.h"
#include "common/model/gguf/gguf_checkpoint.h"
#include "common/model/weight_loader.h"

namespace kvrelay {
namespace {

namespace fs = std::filesystem;

bool IsGguf(const fs::path& path) {
  std::error_code ignored;
  return gguf::IsGgufName(path.string()) && !fs::is_directory(path, ignored);
}

// Both leave out the sizes.
absl::StatusOr<StoredModel> OpenGguf(const fs::path& path) {
  KVRELAY_ASSIGN_OR_RETURN(const auto model, gguf::MappedModel::Open(path));
  KVRELAY_ASSIGN_OR_RETURN(DecoderConfig config,
                           ReadDecoderConfig(gguf::FilesOf(path, model->header)));
  absl::StatusOr<std::unique_ptr<WeightSource>> weights = gguf::OpenWeights(model, config);
  if (!weights.ok()) return Annotate(weights.status(), path.string());
  return StoredModel{path, *std::move(weights), std::move(config), ModelSizes(0)};
}

absl::StatusOr<StoredModel> OpenCheckpoint(const fs::path& path) {
  KVRELAY_ASSIGN_OR_RETURN(const ModelFiles files, OpenModelFiles(path));
  KVRELAY_ASSIGN_OR_RETURN(Checkpoint checkpoint, Checkpoint::Open(path));
  KVRELAY_ASSIGN_OR_RETURN(DecoderConfig config, ReadDecoderConfig(files));
  KVRELAY_ASSIGN_OR_RETURN(const QuantizationScheme scheme, ReadQuantizationScheme(files));
  KVRELAY_RETURN_IF_ERROR(Annotate(checkpoint.JoinQuantized(scheme), path.string()));
  return StoredModel{path, std::make_unique<Checkpoint>(std::move(checkpoint)), std::move(config),
                     ModelSizes(0)};
}

}  // namespace

absl::StatusOr<ModelFiles> OpenModelFiles(const fs::path& path) {
  std::error_code error;
  const bool is_folder = fs::is_directory(path, error);
  if (error) return absl::ErrnoToStatus(error.value(), Cat("cannot read model ", path.string()));
  if (IsGguf(path)) {
    KVRELAY_ASSIGN_OR_RETURN(const auto model, gguf::MappedModel::Open(path));
    return gguf::FilesOf(path, model->header, model);
  }
  const fs::path folder = is_folder ? path : path.has_parent_path() ? path.parent_path() : ".";
  // Weights in another format come with no config.json, and the error should name the format.
  if (!IsPresent(folder / "config.json")) KVRELAY_RETURN_IF_ERROR(Checkpoint::Open(path).status());
  return ModelFiles(folder);
}

bool StoredModel::HasBf16Weights() const {
  return std::ranges::any_of(weights->Names(), [&](const std::string& name) {
    return weights->Info(name).encoding.float_type == DType::kBF16;
  });
}

bool StoredModel::HasQuantizedWeights() const {
  return std::ranges::any_of(weights->Names(), [&](const std::string& name) {
    return weights->Info(name).encoding.blocks.has_value();
  });
}

absl::StatusOr<StoredModel> OpenModel(const fs::path& path, const LoadOptions& options) try {
  KVRELAY_ASSIGN_OR_RETURN(StoredModel model, IsGguf(path) ? OpenGguf(path) : OpenCheckpoint(path));
  const bool quantizes = options.weights != WeightFormat::kAsStored;
  model.is_quantized = model.HasQuantizedWeights();
  if (quantizes && model.is_quantized) {
    return InvalidArgument(path.string(), " is quantised already, and --weights ",
                           NameOf(options.weights),
                           " would round it a second time; leave out --weights");
  }
  absl::StatusOr<ModelSizes> sizes = MeasureWeights(model.config, *model.weights, options.weights);
  if (!sizes.ok()) return Annotate(sizes.status(), path.string());
  model.sizes = *std::move(sizes);
  model.is_quantized |= quantizes;
  return model;
} catch (const std::bad_alloc&) {
  return Error(absl::StatusCode::kResourceExhausted, path.string(), ": no memory to read it");
}

absl::StatusOr<StoredModel> FirstRankOf(const StoredModel& model, const LoadOptions& options,
                                        int num_ranks) {
  if (num_ranks == 1) return model;
  KVRELAY_ASSIGN_OR_RETURN(
      ModelSizes sizes, MeasureWeights(model.config, *model.weights, options.weights, num_ranks));
  return StoredModel{model.path, model.weights, model.config.OfRank({0, num_ranks}),
                     std::move(sizes), model.is_quantized};
}

}  // namespace kvrelay
