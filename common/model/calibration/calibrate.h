// Makes a model's int4 projections. docs/models.md describes the method and its cost.
//
//   1. A rough copy of the model, with every weight rounded to the nearest level, writes a text.
//   2. That text goes through the model once. Each projection is quantised when the text
//      reaches it, for the inputs that the quantised projections before it have produced.
//
// The unquantised weights are read a matrix at a time, and are never all in memory.
#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>

#include <filesystem>
#include <string>

#include "common/model/config.h"
#include "common/model/weight_cache.h"
#include "common/model/weight_plan.h"
#include "common/model/weight_source.h"
#include "kernels/cpu/cpu_backend.h"

namespace kvrelay {

// Where the text and the projections are kept. Whatever the cache has is used as it is, so a
// calibration that was interrupted resumes.
struct CalibrationFiles {
  std::string TextName() const { return key + ".text"; }
  std::string NameOf(const WeightRequest& projection) const {
    return key + "." + projection.tensors[0].name;
  }

  WeightCache& cache;
  std::string key;  // It must cover everything that the results depend on.
  // If set, the rough copy of the model is mapped from files in this folder, which is then removed.
  std::filesystem::path spill_folder;
};

// Calls `take` for each projection, with bytes that are valid during the call, and stops if that
// fails. The work is done on a CPU back end of its own, and the bytes do not depend on `options`,
// unless those name the target amx_bf16, which rounds in a way of its own.
absl::Status Calibrate(
    const DecoderConfig& config, const WeightSource& source, const CpuOptions& options,
    const CalibrationFiles& files,
    absl::FunctionRef<absl::Status(const WeightRequest&, const QuantizedMatrix&)> take);

}  // namespace kvrelay
