// How the heads of a layer, and so its KV or its recurrent state, are divided into equal shards.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>

#include "kernels/kv_store.h"

namespace kvrelay {

// One of `count` shards, such as that of a rank in tensor parallelism. Each has consecutive heads.
// If there are fewer heads than shards, each has one, and neighbours have copies of the same.
struct Shard {
  int index = 0;
  int count = 1;

  // One of `count` and `num_heads` must divide the other.
  constexpr int FirstOf(int num_heads) const {
    return static_cast<int>(int64_t{index} * num_heads / count);
  }
  constexpr int SizeOf(int num_heads) const { return (num_heads + count - 1) / count; }
};

// Whether a layer can have that many shards. Those of a recurrent layer cannot be copies.
bool CanShard(const LayerShape& whole, int num_shards);

// What each of them keeps.
LayerShape ShapeOfShard(const LayerShape& whole, int num_shards);
KvGeometry GeometryOfShard(const KvGeometry& whole, int num_shards);

// Bytes that are consecutive both in some slots of a whole layer and in those of a shard, if each
// is laid out as the host side of KvStore::Gather().
struct ShardPiece {
  int64_t whole_offset;
  int64_t shard_offset;
  int64_t size_bytes;
};

// Visits the pieces that make up a shard's slots.
void ForEachPiece(const LayerShape& whole, DType dtype, int num_slots, Shard shard,
                  const std::function<void(const ShardPiece&)>& visit);

}  // namespace kvrelay
