#include "kernels/backend.h"

#include <algorithm>
#include <stdexcept>

#include "kernels/host_sampler.h"

namespace kvrelay {

void CheckContiguity(const PagedBatch& batch, const PoolLayout& layout) {
  for (size_t s = 0; layout.has_extents() && s < batch.kv_last_page_len.size(); ++s) {
    for (int i = batch.kv_indptr[s] + 1; i < batch.kv_indptr[s + 1]; ++i) {
      if (batch.kv_indices[i] == batch.kv_indices[i - 1] + 1) continue;
      throw std::logic_error("a sequence in a pool of extents is not contiguous");
    }
  }
}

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
