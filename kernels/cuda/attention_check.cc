#include "kernels/cuda/attention_check.h"

#include <utility>

#include "kernels/reference/self_check.h"

namespace kvrelay::cuda {
namespace {

// The tensor cores round queries and weights to 16 bits.
constexpr float kAttentionTolerance = 0.03F;

}  // namespace

std::optional<std::string> CheckAttentionKernels(Backend& backend, KernelFeatures& features,
                                                 const AttentionSpec& spec,
                                                 const KvGeometry& geometry, CudaWarner warn) {
  const auto check = [&] {
    return CheckAttentionShape(backend, spec, geometry, kAttentionTolerance);
  };
  const std::optional<std::string> fault = check();
  if (!fault || !std::exchange(features.has_warpgroups, false)) return fault;
  if (warn) warn("not using Hopper's kernel for prompts, which failed its check: " + *fault);
  return check();
}

}  // namespace kvrelay::cuda
