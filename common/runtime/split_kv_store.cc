#include "common/runtime/split_kv_store.h"

#include "kernels/backend.h"
#include "kernels/kv_rewrite.h"

namespace kvrelay {

SplitKvStore::SplitKvStore(std::unique_ptr<KvStore> front, std::unique_ptr<KvStore> back)
    : front_(std::move(front)), back_(std::move(back)), geometry_(front_->geometry()) {
  geometry_.num_layers += back_->geometry().num_layers;
}

void SplitKvStore::CopyPage(PageId from, PageId to) {
  // The device only queues its copy, which then runs while the host makes its own.
  back_->CopyPage(from, to);
  front_->CopyPage(from, to);
}

// The device goes first, because it is the likelier to run out. If the host runs out instead, the
// device's part stays committed until the page is discarded.
bool SplitKvStore::Commit(PageId page) { return back_->Commit(page) && front_->Commit(page); }

void SplitKvStore::Prepare(PageId page) {
  front_->Prepare(page);
  back_->Prepare(page);
}

int64_t SplitKvStore::committed_bytes() const {
  return front_->committed_bytes() + back_->committed_bytes();
}

void SplitKvStore::Discard(std::span<const PageId> pages) {
  front_->Discard(pages);
  back_->Discard(pages);
}

std::pair<KvStore*, KvSlots> SplitKvStore::Route(KvSlots slots) const {
  const int num_front_layers = front_->geometry().num_layers;
  if (slots.layer < num_front_layers) return {front_.get(), slots};
  slots.layer -= num_front_layers;
  return {back_.get(), slots};
}

void SplitKvStore::Gather(const KvSlots& slots, DType dtype, void* host) const {
  const auto [store, own] = Route(slots);
  store->Gather(own, dtype, host);
}

void SplitKvStore::Scatter(const KvSlots& slots, DType dtype, const void* host) {
  const auto [store, own] = Route(slots);
  store->Scatter(own, dtype, host);
}

// Any memory suits the host's store.
std::shared_ptr<char> SplitKvStore::LendStaging(int64_t size_bytes) const {
  return back_->LendStaging(size_bytes);
}

void SplitKvStore::Rewrite(const KvRewrite& rewrite) {
  const int num_front_layers = front_->geometry().num_layers;
  const size_t layer_floats = rewrite.given.size() / geometry_.num_layers;
  const AttentionSpec attention = rewrite.attention.FromLayer(num_front_layers);
  back_->Rewrite({.old_pages = rewrite.old_pages,
                  .new_pages = rewrite.new_pages,
                  .moves = rewrite.moves,
                  .num_given = rewrite.num_given,
                  .given = rewrite.given.subspan(num_front_layers * layer_floats),
                  .rotations = rewrite.rotations,
                  .attention = attention});
  front_->Rewrite(rewrite);
}

std::unique_ptr<KvStore> CreateKvStore(Backend& backend, const LayerSplit& split,
                                       const KvGeometry& geometry, int num_pages) {
  if (split.num_host_layers == 0) return backend.CreateKvStore(geometry, num_pages);
  KvGeometry front = geometry, back = geometry;
  front.num_layers = split.num_host_layers;
  back.num_layers -= split.num_host_layers;
  return std::make_unique<SplitKvStore>(split.host->CreateKvStore(front, num_pages),
                                        backend.CreateKvStore(back, num_pages));
}

}  // namespace kvrelay
