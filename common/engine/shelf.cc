#include "common/engine/shelf.h"

#include <algorithm>
#include <string>
#include <vector>

#include "common/kv/kv_block.h"

namespace kvrelay {
namespace {

class HostKv final : public SavedKv {
 public:
  HostKv(const KvStore& store, std::span<const PageId> pages, int num_slots)
      : geometry_(store.geometry()), block_slots_(SlotsPerChunk(geometry_, geometry_.dtype)) {
    for (int first = 0; first < num_slots; first += block_slots_) {
      const int count = std::min(block_slots_, num_slots - first);
      for (int layer = 0; layer < geometry_.num_layers; ++layer) {
        std::string& block = blocks_.emplace_back(count * geometry_.SlotBytes(geometry_.dtype), 0);
        store.Gather({pages, layer, first, count}, geometry_.dtype, block.data());
      }
    }
  }

  void Restore(SlotRange slots, std::span<const PageId> pages, KvStore& store) const override {
    for (int first = slots.begin; first < slots.end;) {
      const int index = first / block_slots_;
      const int count = std::min(slots.end, (index + 1) * block_slots_) - first;
      for (int layer = 0; layer < geometry_.num_layers; ++layer) {
        ScatterPart(blocks_[index * geometry_.num_layers + layer], geometry_.dtype,
                    first % block_slots_, {pages, layer, first, count}, store);
      }
      first += count;
    }
  }

 private:
  const KvGeometry geometry_;
  const int block_slots_;
  std::vector<std::string> blocks_;  // [first slot / block_slots_][layer]
};

}  // namespace

KvHandle Shelf::MakeHandle() {
  return {new KeptKv, [this](KeptKv* abandoned) {
            abandoned->can_be_dropped_ = true;
            // Only the engine thread may touch the pool.
            mailbox_.Post([this, kept = std::unique_ptr<KeptKv>(abandoned)] {
              if (kept->pages_) in_pool_.erase(kept->place_);
              kept->pages_.reset();
            });
          }};
}

KvHandle Shelf::Keep(Sequence pages, bool can_be_rebuilt, bool is_publishable) {
  KvHandle kept = MakeHandle();
  kept->pages_ = std::move(pages);
  kept->can_be_dropped_ = can_be_rebuilt;
  kept->is_publishable_ = is_publishable;
  kept->place_ = in_pool_.insert(in_pool_.end(), kept.get());
  return kept;
}

KvHandle Shelf::Keep(std::shared_ptr<const SavedKv> saved) {
  KvHandle kept = MakeHandle();
  kept->saved_ = std::move(saved);
  return kept;
}

KvHandle Shelf::Fork(const KeptKv& kept, int num_slots, bool can_be_rebuilt) {
  KvHandle fork = kept.pages_
                      ? Keep(kept.pages_->Fork(num_slots), can_be_rebuilt, kept.is_publishable_)
                      : MakeHandle();
  if (!can_be_rebuilt) fork->saved_ = kept.saved_;
  return fork;
}

KvHandle Shelf::Spill(const Sequence& pages, int num_slots) {
  return Keep(std::make_shared<HostKv>(store_, pages.pages(), num_slots));
}

void Shelf::Touch(KeptKv& kept) {
  if (kept.pages_) in_pool_.splice(in_pool_.end(), in_pool_, kept.place_);
}

bool Shelf::Evict() {
  if (in_pool_.empty()) return false;
  KeptKv& oldest = *in_pool_.front();
  if (!oldest.can_be_dropped_ && !oldest.saved_) {
    oldest.saved_ =
        std::make_shared<HostKv>(store_, oldest.pages_->pages(), oldest.pages_->num_tokens());
  }
  oldest.pages_.reset();
  in_pool_.pop_front();
  return true;
}

}  // namespace kvrelay
