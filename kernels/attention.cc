#include "kernels/attention.h"

#include <stdexcept>

namespace kvrelay {

void CheckContiguity(const PagedBatch& batch, const PoolLayout& layout) {
  for (size_t s = 0; layout.has_extents() && s < batch.kv_last_page_len.size(); ++s) {
    for (int i = batch.kv_indptr[s] + 1; i < batch.kv_indptr[s + 1]; ++i) {
      if (batch.kv_indices[i] == batch.kv_indices[i - 1] + 1) continue;
      throw std::logic_error("a sequence in a pool of extents is not contiguous");
    }
  }
}

}  // namespace kvrelay
