#include "kernels/backend.h"

#include <algorithm>

#include "kernels/host_sampler.h"

namespace kvrelay {

void Backend::Write(std::span<const float> values, float* target) {
  std::ranges::copy(values, target);
}

std::unique_ptr<Sampler> Backend::CreateSampler(int /*vocab_size*/) {
  return std::make_unique<HostSampler>();
}

void Backend::NormalizeAndMatMul(const Norm& norm, Rows x, Rows scratch, const Linear& linear,
                                 Rows out) {
  Normalize(norm, x, scratch);
  MatMul(scratch, linear.weights, linear.bias, WriteMode::kOverwrite, out);
}

void Backend::ActivateAndMatMul(Activation activation, Rows x, Rows multiplier,
                                const Linear& linear, WriteMode mode, Rows out) {
  Activate(activation, x, multiplier);
  MatMul(x, linear.weights, linear.bias, mode, out);
}

}  // namespace kvrelay
