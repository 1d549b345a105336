// The reference back end's KV store and attention.
#pragma once

#include <memory>

#include "kernels/attention.h"

namespace kvrelay {

std::unique_ptr<KvStore> CreateReferenceKvStore(const KvGeometry& geometry, int num_pages);

// It uses only Gather() and Scatter(), so it runs over the store of any back end.
std::unique_ptr<Attention> CreateReferenceAttention(const AttentionSpec& spec);

}  // namespace kvrelay
