#include "common/model/model.h"

#include "kernels/host_sampler.h"

namespace kvrelay {

std::unique_ptr<Sampler> Model::CreateSampler() { return std::make_unique<HostSampler>(); }

std::span<const float> Model::Download(Rows logits) {
  return {logits.row(0), static_cast<size_t>(logits.num_rows) * logits.num_cols};
}

}  // namespace kvrelay
