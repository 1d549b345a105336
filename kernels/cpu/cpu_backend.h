// The vectorised, threaded CPU back end. docs/kernels.md gives its layouts and order of summation.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "kernels/backend.h"
#include "kernels/weight_store.h"

namespace kvrelay {

struct CpuOptions {
  int num_threads = 1;  // Includes the calling thread.
  std::string target;   // One of CpuTargets(), or empty for the best that passes its check.
  std::shared_ptr<WeightStore> weight_store;  // Null keeps the matrices in process memory.
  // With kBF16, whatever is multiplied by bf16 weights or bf16 KV is first rounded to bf16.
  DType activations = DType::kF32;
  bool shares_weights = false;  // With other processes, unless there is a store. See WeightArena.
  bool places_threads = false;  // See ThreadPool::SpreadOverCores().
  // Gives SSSE3's quantised products and recurrences the bits of the other targets, by slow
  // emulation.
  bool emulates_fma = false;
};

struct CpuBackendResult {
  std::unique_ptr<Backend> backend;   // Null if no target is usable.
  std::vector<std::string> problems;  // Why each better target was not used.
};

// A target is used only after a check of every op against the reference, which takes a few ms.
CpuBackendResult CreateCpuBackend(const CpuOptions& options);

// The instruction sets that this processor runs, best first, such as "avx512_bf16" or "neon".
std::vector<std::string> CpuTargets();

}  // namespace kvrelay
