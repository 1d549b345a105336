// The paged half of the reference back end.
#pragma once

#include <memory>

#include "kernels/backend.h"

namespace kvrelay {

std::unique_ptr<KvStore> CreateReferenceKvStore(const KvGeometry& geometry, int num_pages);

// Goes through Gather and Scatter alone, so it runs over the store of any back end.
std::unique_ptr<Attention> CreateReferenceAttention(const AttentionSpec& spec);

}  // namespace kvrelay
