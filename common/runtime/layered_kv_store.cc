#include "common/runtime/layered_kv_store.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "common/kv/pool_shares.h"
#include "common/runtime/sharded_kv_store.h"
#include "kernels/backend.h"
#include "kernels/kv_rewrite.h"
#include "kernels/shard.h"

namespace kvrelay {
namespace {

// A pool that consists of one store for each back end and shape of layer.
class LayeredKvStore final : public KvStore {
 public:
  // It has either the layers with a sliding window, or the others and a store of those. It keeps
  // one rank's shard of `whole`, which alone decides how many ids there are.
  LayeredKvStore(Backend& backend, const ModelSplit& split, const KvGeometry& whole, int num_pages,
                 bool is_window_store)
      : geometry_(GeometryOfShard(whole, split.num_ranks())),
        num_pages_(num_pages),
        is_window_store_(is_window_store),
        places_(whole.num_layers) {
    if (is_window_store) {
      geometry_.layout = {};  // A window moves on, so its pages cannot stay in an extent.
    } else if (whole.window.size > 0) {
      window_store_ = std::make_unique<LayeredKvStore>(backend, split, whole, num_pages, true);
      places_ = window_store_->places_;
    }
    // The device's parts come first. It only queues a copy, which then runs while the host makes
    // its own, and it is the likelier to run out of memory.
    AddParts(backend, whole, split.num_host_layers, whole.num_layers);
    if (split.num_host_layers > 0) AddParts(*split.host, whole, 0, split.num_host_layers);
  }

  const KvGeometry& geometry() const override { return geometry_; }
  int num_pages() const override { return num_pages_; }
  KvStore* window_store() override { return window_store_.get(); }
  std::pair<KvStore*, int> PartOf(int layer) override { return places_[layer]; }

  void CopyPage(PageId from, PageId to) override {
    for (const Part& part : paged_) part.store->CopyPage(from, to);
  }

  bool Commit(PageId page) override { return CommitIn(paged_, page); }
  bool CommitState(StateId state) override { return CommitIn(recurrent_, state); }

  void Prepare(PageId page) override {
    for (const Part& part : paged_) part.store->Prepare(page);
  }

  void Discard(std::span<const PageId> pages) override {
    for (const Part& part : paged_) part.store->Discard(pages);
  }

  void DiscardStates(std::span<const StateId> states) override {
    for (const Part& part : recurrent_) part.store->Discard(states);
  }

  int64_t committed_bytes() const override {
    int64_t size_bytes = window_store_ ? window_store_->committed_bytes() : 0;
    for (const Part& part : paged_) size_bytes += part.store->committed_bytes();
    for (const Part& part : recurrent_) size_bytes += part.store->committed_bytes();
    return size_bytes;
  }

  void Gather(const KvSlots& slots, DType dtype, void* host) const override {
    const auto [store, layer] = places_[slots.layer];
    store->Gather({slots.pages, layer, slots.first, slots.count}, dtype, host);
  }

  void Scatter(const KvSlots& slots, DType dtype, const void* host) override {
    const auto [store, layer] = places_[slots.layer];
    store->Scatter({slots.pages, layer, slots.first, slots.count}, dtype, host);
  }

  // Any memory suits the host's parts.
  std::shared_ptr<char> LendStaging(int64_t size_bytes) const override {
    return (paged_.empty() ? window_store_.get() : paged_.front().store.get())
        ->LendStaging(size_bytes);
  }

  void Rewrite(const KvRewrite& rewrite) override {
    for (const Part& part : paged_) {
      AttentionSpec attention = rewrite.attention.ForLayers(part.layers);
      attention.num_kv_heads = part.store->geometry().num_heads;
      attention.head_dim = part.store->geometry().head_dim;
      const std::vector<float> given = GivenTo(part, rewrite);
      part.store->Rewrite({.old_pages = rewrite.old_pages,
                           .new_pages = rewrite.new_pages,
                           .moves = rewrite.moves,
                           .num_given = rewrite.num_given,
                           .given = given,
                           .rotations = rewrite.rotations,
                           .attention = attention});
    }
  }

 private:
  struct Part {
    std::vector<int> layers;
    std::unique_ptr<KvStore> store;
  };

  bool Owns(int layer) const { return geometry_.window.Contains(layer) == is_window_store_; }

  void AddParts(Backend& backend, const KvGeometry& whole, int first_layer, int end_layer) {
    const PoolShares shares = PoolShares::Of(whole, num_pages_);
    const int num_ids =
        is_window_store_ ? shares.MaxWindowPages(num_pages_) : shares.MaxPages(num_pages_);
    for (int first = first_layer; first < end_layer; ++first) {
      const LayerShape shape = geometry_.ShapeOf(first);
      if (!Owns(first) || places_[first].first != nullptr || shape == LayerShape()) continue;
      Part& part = (shape.has_pages() ? paged_ : recurrent_).emplace_back();
      for (int layer = first; layer < end_layer; ++layer) {
        if (Owns(layer) && geometry_.ShapeOf(layer) == shape) part.layers.push_back(layer);
      }
      const int num_layers = std::ssize(part.layers);
      KvGeometry own = geometry_;
      own.SetLayers(std::vector(num_layers, shape));
      own.window = {};
      part.store = shape.has_pages() ? backend.CreateKvStore(own, num_ids)
                                     : backend.CreateStateStore(shape.recurrent, num_layers,
                                                                num_pages_ / whole.PagesPerState());
      for (int i = 0; i < num_layers; ++i) places_[part.layers[i]] = {part.store.get(), i};
    }
  }

  // If a later part runs out, the earlier ones stay committed until the id is discarded.
  static bool CommitIn(const std::vector<Part>& parts, PageId id) {
    return std::ranges::all_of(parts, [id](const Part& part) { return part.store->Commit(id); });
  }

  // The part's layers of KvRewrite::given.
  std::vector<float> GivenTo(const Part& part, const KvRewrite& rewrite) const {
    std::vector<float> given;
    auto next = rewrite.given.begin();
    for (int layer = 0; layer < geometry_.num_layers; ++layer) {
      const LayerShape shape = geometry_.ShapeOf(layer);
      const int64_t num_floats = int64_t{2} * rewrite.num_given * shape.num_heads * shape.head_dim;
      if (places_[layer].first == part.store.get()) {
        given.insert(given.end(), next, next + num_floats);
      }
      next += num_floats;
    }
    return given;
  }

  KvGeometry geometry_;
  const int num_pages_;
  const bool is_window_store_;
  std::unique_ptr<LayeredKvStore> window_store_;
  std::vector<Part> paged_;
  std::vector<Part> recurrent_;
  std::vector<std::pair<KvStore*, int>> places_;  // [layer]; null for one that keeps nothing
};

}  // namespace

std::unique_ptr<KvStore> CreateKvStore(Backend& backend, const ModelSplit& split,
                                       const KvGeometry& geometry, int num_pages) {
  const auto create_on = [&](Backend& rank) {
    return std::make_unique<LayeredKvStore>(rank, split, geometry, num_pages,
                                            /*is_window_store=*/false);
  };
  if (split.num_ranks() > 1) {
    std::vector<std::unique_ptr<KvStore>> pools;
    for (Backend* rank : split.RanksFrom(backend)) pools.push_back(create_on(*rank));
    return JoinRankPools(geometry, std::move(pools));
  }
  if (split.num_host_layers == 0 && geometry.is_uniform() && geometry.window.size == 0) {
    return backend.CreateKvStore(geometry, num_pages);
  }
  return create_on(backend);
}

}  // namespace kvrelay
