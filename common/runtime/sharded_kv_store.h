#pragma once

#include <memory>
#include <vector>

#include "kernels/kv_store.h"

namespace kvrelay {

// Joins the pools of a model's ranks, each of which has its Shard of every layer's heads, under the
// same ids. The result gathers and scatters whole slots, so nothing outside it depends on the
// number of ranks.
std::unique_ptr<KvStore> JoinRankPools(const KvGeometry& whole,
                                       std::vector<std::unique_ptr<KvStore>> pools);

// How many of `num_ranks` hold different heads, in the layer that has the fewest. A rank holds at
// most that part of a pool's size, which does not count the copies.
int CountDistinctShards(const KvGeometry& whole, int num_ranks);

// The pool of one rank. A pool that JoinRankPools() did not make is that of the only rank.
KvStore& PoolOfRank(KvStore& pool, int rank);

}  // namespace kvrelay
