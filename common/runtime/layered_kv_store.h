#pragma once

#include <memory>

#include "common/model/model.h"
#include "kernels/kv_store.h"

namespace kvrelay {

// Creates the KV pool of a model that was loaded onto `backend` with `split`, which may be no
// split.
//
// Layers that are on one back end and have one shape share a store of that back end, in the order
// of their numbers, and KvStore::PartOf() finds it. A page or a state has the same id in all of
// them. Layers with a sliding window are kept apart from the others: see KvStore::window_store().
// With several ranks, all of that holds for each PoolOfRank(). A hybrid's pool must be large enough
// for one state.
std::unique_ptr<KvStore> CreateKvStore(Backend& backend, const ModelSplit& split,
                                       const KvGeometry& geometry, int num_pages);

}  // namespace kvrelay
