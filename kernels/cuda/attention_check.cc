#include "kernels/cuda/attention_check.h"

#include <utility>

#include "kernels/cuda/flashinfer_check.h"
#include "kernels/cuda/flashinfer_prompts.h"
#include "kernels/reference/self_check.h"

namespace kvrelay::cuda {
namespace {

// The tensor cores round queries and weights to 16 bits.
constexpr float kAttentionTolerance = 0.03F;

std::optional<std::string> CheckOwnKernels(Backend& backend, KernelFeatures& features,
                                           const AttentionSpec& spec, const KvGeometry& geometry,
                                           CudaWarner warn) {
  const auto check = [&] {
    return CheckAttentionShape(backend, spec, geometry, kAttentionTolerance);
  };
  const std::optional<std::string> fault = check();
  if (!fault || !std::exchange(features.has_warpgroups, false)) return fault;
  if (warn) warn("not using Hopper's kernel for prompts, which failed its check: " + *fault);
  return check();
}

}  // namespace

std::optional<std::string> CheckAttentionKernels(Backend& backend, KernelFeatures& features,
                                                 const AttentionSpec& spec,
                                                 const KvGeometry& geometry, CudaWarner warn) {
  if (auto fault = CheckOwnKernels(backend, features, spec, geometry, warn)) return fault;
  if (!FitsFlashInfer(spec.head_dim, geometry.dtype) || !FlashInferPrompts::Supports(spec) ||
      !WantsFlashInfer(features.has_warpgroups && FitsWarpgroups(spec.head_dim, geometry.dtype))) {
    return std::nullopt;
  }
  const AttentionShape shape{spec.num_heads, spec.num_kv_heads, spec.head_dim, geometry.page_size,
                             geometry.dtype};
  return CheckFlashInfer(backend, features, shape, kAttentionTolerance, warn);
}

}  // namespace kvrelay::cuda
