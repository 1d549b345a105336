#include "kernels/shard.h"

#include <utility>
#include <vector>

namespace kvrelay {

bool CanShard(const LayerShape& whole, int num_shards) {
  if (!whole.is_recurrent())
    return whole.num_heads % num_shards == 0 || num_shards % whole.num_heads == 0;
  const int num_key_heads = whole.recurrent.num_key_heads();
  return num_shards == 1 || (num_key_heads > 0 && num_key_heads % num_shards == 0);
}

LayerShape ShapeOfShard(const LayerShape& whole, int num_shards) {
  LayerShape shape = whole;
  shape.num_heads = Shard{0, num_shards}.SizeOf(whole.num_heads);
  shape.recurrent.num_heads /= num_shards;
  shape.recurrent.num_channels /= num_shards;
  return shape;
}

KvGeometry GeometryOfShard(const KvGeometry& whole, int num_shards) {
  std::vector<LayerShape> shapes(whole.num_layers);
  for (int layer = 0; layer < whole.num_layers; ++layer) {
    shapes[layer] = ShapeOfShard(whole.ShapeOf(layer), num_shards);
  }
  KvGeometry geometry = whole;
  geometry.SetLayers(std::move(shapes));
  return geometry;
}

void ForEachPiece(const LayerShape& whole, DType dtype, int num_slots, Shard shard,
                  const std::function<void(const ShardPiece&)>& visit) {
  int64_t whole_offset = 0, shard_offset = 0;
  const auto take_heads = [&](int num_heads, int64_t head_bytes) {
    const int64_t size_bytes = shard.SizeOf(num_heads) * head_bytes;
    if (size_bytes == 0) return;
    visit({whole_offset + shard.FirstOf(num_heads) * head_bytes, shard_offset, size_bytes});
    whole_offset += num_heads * head_bytes;
    shard_offset += size_bytes;
  };
  if (whole.has_pages()) {
    const int64_t element_bytes = whole.head_dim * SizeOf(dtype), scale_bytes = SizeOfScale(dtype);
    for (const int64_t head_bytes : {element_bytes, scale_bytes}) {
      for (int row = 0; row < 2 * num_slots; ++row) take_heads(whole.num_heads, head_bytes);
    }
    return;
  }
  // The channels of a row are its queries, its keys and its values.
  const RecurrentShape& state = whole.recurrent;
  const int value_size = state.num_heads * state.value_dim;
  const int key_size = (state.num_channels - value_size) / 2;
  for (int row = 0; row < state.num_conv_rows; ++row) {
    for (const int size : {key_size, key_size, value_size}) take_heads(size, sizeof(float));
  }
  take_heads(state.num_heads, int64_t{state.key_dim} * state.value_dim * sizeof(float));
}

}  // namespace kvrelay
