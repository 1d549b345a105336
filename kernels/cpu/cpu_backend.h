// The vectorised, threaded CPU back end. docs/kernels.md gives its layouts and order of summation.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "kernels/backend.h"
#include "kernels/weight_store.h"

namespace kvrelay {

struct CpuOptions {
  int num_threads = 1;  // the calling thread included
  std::string target;   // one of CpuTargets(); empty: the best that passes its check
  std::shared_ptr<WeightStore> keeper;  // of its matrices; null for its own memory
};

struct CpuBackendResult {
  std::unique_ptr<Backend> backend;   // null if none is usable
  std::vector<std::string> problems;  // each target passed over, and why
};

// A target is used only after a check of every op against the reference, which takes a few ms.
CpuBackendResult CreateCpuBackend(const CpuOptions& options);

// The instruction sets that this processor runs, best first: "avx512", "avx2", "ssse3" or "neon".
std::vector<std::string> CpuTargets();

}  // namespace kvrelay
