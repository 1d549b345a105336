#include "common/model/cache_kernels.h"

#include <algorithm>
#include <cmath>

#include "common/base/check.h"

namespace kvrelay {
namespace {

// Layers that share a RoPE agree in the size of their heads.
RopeSpec RopeSpecOf(const DecoderConfig& config, int index) {
  const Rope& rope = config.ropes[index];
  int head_dim = config.first_attention().head_dim;
  for (const LayerConfig& layer : config.layers) {
    if (layer.attention.rope_index == index) head_dim = layer.attention.head_dim;
  }
  RopeSpec spec{.frequencies = RopeFrequencies(rope, head_dim),
                .magnitude = static_cast<float>(rope.magnitude),
                .exact_from = config.max_context};
  if (rope.type == Rope::Type::kLongRope) {
    spec.long_frequencies = RopeFrequencies(rope, head_dim, /*is_long=*/true);
  }
  return spec;
}

float ScoreScaleOf(const AttentionConfig& config) {
  const double dim = config.score_dim > 0 ? config.score_dim : config.head_dim;
  return config.scale_scores ? static_cast<float>(1 / std::sqrt(dim)) : 1;
}

}  // namespace

CacheKernels::CacheKernels(const DecoderConfig& config, Backend& backend, int first_layer,
                           int end_layer,
                           absl::FunctionRef<std::span<const float>(int layer)> sinks_of)
    : places_(end_layer) {
  const SlidingWindow window = config.sliding_window();
  for (int layer = first_layer; layer < end_layer; ++layer) {
    const int keeper = config.layers[layer].attention.kv_source.value_or(layer);
    places_[layer] = Join(keeper, config.layers[keeper].shape(), window.Contains(keeper));
  }
  const AttentionSpec whole = AttentionSpecOf(config);
  for (Group& group : groups_) {
    if (group.shape.is_recurrent()) {
      group.recurrence = backend.CreateRecurrence(group.shape.recurrent);
      continue;
    }
    AttentionSpec spec = whole.ForLayers(group.layers);
    spec.num_kv_heads = group.shape.num_heads;
    spec.head_dim = group.shape.head_dim;
    for (const int layer : group.layers) {
      const std::span<const float> sinks = sinks_of(layer);
      spec.sinks.insert(spec.sinks.end(), sinks.begin(), sinks.end());
    }
    group.attention = backend.CreateAttention(spec);
  }
}

CacheKernels::Place CacheKernels::Join(int layer, const LayerShape& shape, bool is_windowed) {
  auto group = std::ranges::find_if(groups_, [&](const Group& each) {
    return each.shape == shape && each.is_windowed == is_windowed;
  });
  if (group == groups_.end()) group = groups_.insert(group, {shape, is_windowed});
  auto member = std::ranges::find(group->layers, layer);
  if (member == group->layers.end()) member = group->layers.insert(member, layer);
  return {static_cast<int>(group - groups_.begin()),
          static_cast<int>(member - group->layers.begin())};
}

void CacheKernels::Reserve(const PassLimits& limits) {
  for (const Group& group : groups_) {
    if (group.attention) group.attention->Reserve(limits);
    if (group.recurrence) group.recurrence->Reserve(limits);
  }
}

void CacheKernels::Plan(const Batch& batch, KvStore& pool) {
  Plan(batch, [&](std::span<const int> layers) -> KvStore& {
    const auto [store, last] = pool.PartOf(layers.back());
    KVRELAY_CHECK(last == std::ssize(layers) - 1);
    return *store;
  });
}

void CacheKernels::Plan(const Batch& batch, StoreOf store_of) {
  paged_ = batch.paged();
  windowed_ = batch.windowed();
  states_ = batch.states();
  for (const Group& group : groups_) {
    if (group.attention) {
      group.attention->Plan(group.is_windowed ? windowed_ : paged_, store_of(group.layers));
    }
    if (group.recurrence) group.recurrence->Plan(states_, store_of(group.layers));
  }
}

std::pair<Attention&, int> CacheKernels::AttentionOf(int layer) const {
  return {*groups_[places_[layer].group].attention, places_[layer].index};
}

std::pair<Recurrence&, int> CacheKernels::RecurrenceOf(int layer) const {
  return {*groups_[places_[layer].group].recurrence, places_[layer].index};
}

void CacheKernels::AwaitStored(int layer) const {
  const auto [group, index] = places_[layer];
  if (groups_[group].attention) return groups_[group].attention->AwaitStored(index);
  groups_[group].recurrence->AwaitStored(index);
}

AttentionSpec AttentionSpecOf(const DecoderConfig& config) {
  const AttentionConfig& first = config.first_attention();
  AttentionSpec spec{.num_heads = first.num_heads,
                     .num_kv_heads = first.num_kv_heads,
                     .head_dim = first.head_dim,
                     .score_scale = ScoreScaleOf(first),
                     .score_cap = static_cast<float>(first.score_cap),
                     .query_scaling = config.query_scaling};
  if (!config.ropes.empty()) spec.ropes.clear();
  for (int i = 0; i < std::ssize(config.ropes); ++i) spec.ropes.push_back(RopeSpecOf(config, i));
  for (const LayerConfig& layer : config.layers) {
    const AttentionConfig& own = layer.attention;
    KVRELAY_CHECK(layer.delta_net ||
                  (own.num_heads == first.num_heads && own.score_cap == first.score_cap &&
                   ScoreScaleOf(own) == spec.score_scale));
    spec.layer_ropes.push_back(own.rope_index);
  }
  return spec;
}

}  // namespace kvrelay
