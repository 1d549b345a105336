// Loading a worker's models onto its devices. docs/offload.md gives the rules.
#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "common/model/load.h"
#include "common/model/model.h"
#include "common/worker/options.h"
#include "kernels/backend.h"

namespace kvrelay {

struct PlacedModel {
  std::unique_ptr<Backend> backend;  // Holds the last layer, or the first rank.
  std::unique_ptr<Backend> host;     // Null unless the model is split.
  std::vector<std::unique_ptr<Backend>> other_ranks;
  std::unique_ptr<Model> model;
  std::unique_ptr<Model> draft;  // Entirely on `backend`. Null without --draft-model.
  WorkerOptions options;  // With the defaults that depend on the model and the device filled in.
};

using BackendFactory =
    absl::FunctionRef<absl::StatusOr<std::unique_ptr<Backend>>(const WorkerOptions&)>;

// Loads onto `backend`. If that is a GPU, the layers that --gpu-layers or --gpu-memory leave over
// go to a CPU back end from `create_backend`; if that is all of them, the GPU is released. With
// --tensor-parallel, `create_backend` gives the other GPUs instead.
absl::StatusOr<PlacedModel> PlaceModel(const std::filesystem::path& path,
                                       const WorkerOptions& options,
                                       std::unique_ptr<Backend> backend,
                                       BackendFactory create_backend);

// The pool that `options` describe, for a model whose last layer is on `backend`.
absl::StatusOr<std::unique_ptr<KvStore>> CreatePool(const WorkerOptions& options, Backend& backend,
                                                    const ModelInfo& model, int num_pages);

// "cuda-sm90" or, with 12 layers on the host, "cpu-avx2:12+cuda-sm90". With only the experts of
// those there, it is "cpu-avx2:0,experts:12+cuda-sm90". `name` gives the word
// for each back end. The number of ranks is left out.
std::string DescribeDevices(const Backend& backend, const ModelSplit& split,
                            std::string (Backend::*name)() const = &Backend::name);

}  // namespace kvrelay
