#include "common/runtime/sharded_kv_store.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "kernels/kv_rewrite.h"
#include "kernels/shard.h"

namespace kvrelay {
namespace {

class ShardedKvStore final : public KvStore {
 public:
  // The pools must outlive it, unless they are `owned`.
  ShardedKvStore(KvGeometry whole, std::vector<KvStore*> pools,
                 std::vector<std::unique_ptr<KvStore>> owned = {})
      : geometry_(std::move(whole)), owned_(std::move(owned)), pools_(std::move(pools)) {
    if (pools_.front()->window_store() == nullptr) return;
    std::vector<KvStore*> windows = pools_;
    for (KvStore*& pool : windows) pool = pool->window_store();
    KvGeometry geometry = geometry_;
    geometry.layout = windows.front()->geometry().layout;
    window_store_ = std::make_unique<ShardedKvStore>(std::move(geometry), std::move(windows));
  }

  KvStore& pool(int rank) const { return *pools_[rank]; }

  const KvGeometry& geometry() const override { return geometry_; }
  int num_pages() const override { return pools_.front()->num_pages(); }
  KvStore* window_store() override { return window_store_.get(); }

  void CopyPage(PageId from, PageId to) override {
    for (KvStore* pool : pools_) pool->CopyPage(from, to);
  }

  // If a later rank runs out, the earlier ones stay committed until the id is discarded.
  bool Commit(PageId page) override {
    return std::ranges::all_of(pools_, [page](KvStore* pool) { return pool->Commit(page); });
  }
  bool CommitState(StateId state) override {
    return std::ranges::all_of(pools_, [state](KvStore* pool) { return pool->CommitState(state); });
  }

  void Prepare(PageId page) override {
    for (KvStore* pool : pools_) pool->Prepare(page);
  }

  void Discard(std::span<const PageId> pages) override {
    for (KvStore* pool : pools_) pool->Discard(pages);
  }

  void DiscardStates(std::span<const StateId> states) override {
    for (KvStore* pool : pools_) pool->DiscardStates(states);
  }

  // As the pool's size counts it, so that the pool is full when a rank's share of that size is.
  int64_t committed_bytes() const override {
    return pools_.front()->committed_bytes() * num_distinct_shards_;
  }

  void Gather(const KvSlots& slots, DType dtype, void* host) const override {
    const LayerShape shape = geometry_.ShapeOf(slots.layer);
    std::vector<std::byte> own(ShardBytes(shape, dtype, slots.count));
    // Of the ranks that have copies of a head, only the first is read.
    const int step = shape.has_pages() ? std::max(1, num_ranks() / shape.num_heads) : 1;
    for (int rank = 0; rank < num_ranks(); rank += step) {
      pools_[rank]->Gather(slots, dtype, own.data());
      ForEachPiece(shape, dtype, slots.count, {rank, num_ranks()}, [&](const ShardPiece& piece) {
        std::memcpy(static_cast<std::byte*>(host) + piece.whole_offset, &own[piece.shard_offset],
                    piece.size_bytes);
      });
    }
  }

  void Scatter(const KvSlots& slots, DType dtype, const void* host) override {
    const LayerShape shape = geometry_.ShapeOf(slots.layer);
    std::vector<std::byte> own(ShardBytes(shape, dtype, slots.count));
    for (int rank = 0; rank < num_ranks(); ++rank) {
      CopyShard(shape, dtype, slots.count, rank, host, own.data());
      pools_[rank]->Scatter(slots, dtype, own.data());
    }
  }

  void Rewrite(const KvRewrite& rewrite) override {
    for (int rank = 0; rank < num_ranks(); ++rank) {
      const std::vector<float> given = GivenTo(rank, rewrite);
      KvRewrite own = rewrite;
      own.given = given;
      pools_[rank]->Rewrite(own);
    }
  }

 private:
  int num_ranks() const { return static_cast<int>(pools_.size()); }

  int64_t ShardBytes(const LayerShape& shape, DType dtype, int num_slots) const {
    return num_slots * ShapeOfShard(shape, num_ranks()).SlotBytes(dtype);
  }

  void CopyShard(const LayerShape& shape, DType dtype, int num_slots, int rank, const void* whole,
                 void* shard) const {
    ForEachPiece(shape, dtype, num_slots, {rank, num_ranks()}, [&](const ShardPiece& piece) {
      std::memcpy(static_cast<std::byte*>(shard) + piece.shard_offset,
                  static_cast<const std::byte*>(whole) + piece.whole_offset, piece.size_bytes);
    });
  }

  // The rank's heads of KvRewrite::given.
  std::vector<float> GivenTo(int rank, const KvRewrite& rewrite) const {
    std::vector<float> given;
    const float* next = rewrite.given.data();
    for (int layer = 0; layer < geometry_.num_layers && rewrite.num_given > 0; ++layer) {
      const LayerShape shape = geometry_.ShapeOf(layer);
      if (!shape.has_pages()) continue;
      const size_t start = given.size();
      given.resize(start + ShardBytes(shape, DType::kF32, rewrite.num_given) / sizeof(float));
      CopyShard(shape, DType::kF32, rewrite.num_given, rank, next, &given[start]);
      next += rewrite.num_given * shape.SlotBytes(DType::kF32) / sizeof(float);
    }
    return given;
  }

  const KvGeometry geometry_;
  const std::vector<std::unique_ptr<KvStore>> owned_;
  const std::vector<KvStore*> pools_;  // [rank]
  const int num_distinct_shards_ = CountDistinctShards(geometry_, num_ranks());
  std::unique_ptr<ShardedKvStore> window_store_;
};

}  // namespace

std::unique_ptr<KvStore> JoinRankPools(const KvGeometry& whole,
                                       std::vector<std::unique_ptr<KvStore>> pools) {
  std::vector<KvStore*> pointers(pools.size());
  std::ranges::transform(pools, pointers.begin(), &std::unique_ptr<KvStore>::get);
  return std::make_unique<ShardedKvStore>(whole, std::move(pointers), std::move(pools));
}

int CountDistinctShards(const KvGeometry& whole, int num_ranks) {
  int count = num_ranks;
  for (int layer = 0; layer < whole.num_layers; ++layer) {
    const LayerShape shape = whole.ShapeOf(layer);
    if (shape.has_pages()) count = std::min(count, shape.num_heads);
  }
  return count;
}

KvStore& PoolOfRank(KvStore& pool, int rank) {
  const auto* const sharded = dynamic_cast<const ShardedKvStore*>(&pool);
  return sharded != nullptr ? sharded->pool(rank) : pool;
}

}  // namespace kvrelay
