#include "common/worker/devices.h"

#include <absl/strings/str_join.h>

#include <cstdlib>

#include "common/base/log.h"
#include "common/model/offload_folder.h"
#include "kernels/cpu/affinity.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/cuda/cuda_backend.h"

namespace kvrelay {
namespace {

// A transfer with a dead peer occupies the device until it is aborted, and a collective until all
// ranks have come to it. Loading a kernel on its first use would wait for that, as would a stream
// that shares its hardware queue. The driver reads these when it starts.
void ShieldFromWaitingNccl() {
  setenv("CUDA_MODULE_LOADING", "EAGER", /*overwrite=*/0);
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", /*overwrite=*/0);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> CreateBackend(const WorkerOptions& options) {
  const Device& device = options.device;
  const bool needs_gpu = device.kind == Device::kCuda || options.num_ranks > 1;
  if (needs_gpu || (device.kind == Device::kAuto && HasCudaBackend())) {
    if (options.transport != Transport::kGrpc || options.num_ranks > 1) ShieldFromWaitingNccl();
    CudaBackendResult gpu =
        CreateCudaBackend(device.index, [](const std::string& message) { LogWarning(message); });
    if (gpu.backend) return std::move(gpu.backend);
    if (needs_gpu) {
      return Error(absl::StatusCode::kFailedPrecondition,
                   options.num_ranks > 1 ? "--tensor-parallel: " : "--device cuda: ", gpu.problem);
    }
    // A worker that was meant for this GPU would look healthy on the CPU, and be far too slow.
    if (gpu.is_gpu_present && options.gpu_layers != 0) {
      return Error(absl::StatusCode::kFailedPrecondition,
                   "this machine's GPU cannot be used: ", gpu.problem,
                   "; to serve from the CPU, give --device cpu");
    }
    LogInfo("using the CPU: ", gpu.problem);
  }

  if (options.places_threads) ConfineToNodes(options.num_threads);
  CpuOptions cpu{.num_threads = options.num_threads,
                 .target = options.cpu_target,
                 .activations = options.CpuActivations(),
                 .shares_weights = options.shares_weights,
                 .places_threads = options.places_threads};
  if (!options.offload_dir.empty()) {
    KVRELAY_ASSIGN_OR_RETURN(cpu.weight_store, OpenOffloadFolder(options.offload_dir));
  }
  CpuBackendResult result = CreateCpuBackend(cpu);
  if (!result.backend) {
    return Error(absl::StatusCode::kFailedPrecondition,
                 "no CPU target is usable: ", absl::StrJoin(result.problems, "; "));
  }
  for (const std::string& problem : result.problems) LogWarning(problem);
  return std::move(result.backend);
}

}  // namespace kvrelay
