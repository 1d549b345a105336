#include "common/kv/session_kv.h"

#include <algorithm>
#include <string>
#include <vector>

#include "common/base/units.h"
#include "common/format/kv_block.h"

namespace kvrelay {
namespace {

class HostKv final : public SwappedKv {
 public:
  HostKv(const KvStore& store, std::span<const PageId> pages, int num_slots)
      : geometry_(store.geometry()) {
    for (int first = 0; first < num_slots; first += kBlockSlots) {
      const int count = std::min(kBlockSlots, num_slots - first);
      for (int layer = 0; layer < geometry_.num_layers; ++layer) {
        const auto block =
            std::make_shared<std::string>(count * geometry_.SlotBytes(geometry_.dtype), 0);
        store.Gather({pages, layer, first, count}, geometry_.dtype, block->data());
        blocks_.push_back(block);
      }
    }
  }

  absl::Status Restore(SlotRange slots, std::span<const PageId> pages,
                       KvStore& store) const override {
    for (int first = slots.begin; first < slots.end;) {
      const int index = first / kBlockSlots;
      const int count = std::min(slots.end, (index + 1) * kBlockSlots) - first;
      for (int layer = 0; layer < geometry_.num_layers; ++layer) {
        ScatterPart(*blocks_[index * geometry_.num_layers + layer], geometry_.dtype,
                    first % kBlockSlots, {pages, layer, first, count}, store);
      }
      first += count;
    }
    return absl::OkStatus();
  }

  std::shared_ptr<const SwappedKv> Shrink(int num_slots) const override {
    const auto prefix = std::make_shared<HostKv>(*this);
    prefix->blocks_.resize(CeilDiv(num_slots, kBlockSlots) * geometry_.num_layers);
    const int num_last = num_slots % kBlockSlots;
    for (auto& block : std::span(prefix->blocks_).last(num_last > 0 ? geometry_.num_layers : 0)) {
      if (std::ssize(*block) == num_last * geometry_.SlotBytes(geometry_.dtype)) break;
      block = std::make_shared<std::string>(
          SliceBlock(*block, geometry_, geometry_.dtype, 0, num_last));
    }
    return prefix;
  }

 private:
  static constexpr int kBlockSlots = 64;

  const KvGeometry geometry_;
  std::vector<std::shared_ptr<const std::string>> blocks_;  // [first slot / kBlockSlots][layer]
};

}  // namespace

KvHandle SessionKvCache::MakeHandle() {
  return {new SessionKv, [this](SessionKv* abandoned) {
            abandoned->can_be_dropped_ = true;
            // Only the engine thread may touch the pool.
            mailbox_.Post([this, kept = std::unique_ptr<SessionKv>(abandoned)] {
              if (kept->pages_) TakePages(*kept);
            });
          }};
}

KvHandle SessionKvCache::Keep(PageTable pages, bool can_be_rebuilt, bool is_publishable) {
  KvHandle kept = MakeHandle();
  for (const PageId page : pages.pages()) ++num_holds_[page];
  kept->pages_ = std::move(pages);
  kept->can_be_dropped_ = can_be_rebuilt;
  kept->is_publishable_ = is_publishable;
  kept->place_ = in_pool_.insert(in_pool_.end(), kept.get());
  return kept;
}

KvHandle SessionKvCache::Keep(std::shared_ptr<const SwappedKv> saved) {
  KvHandle kept = MakeHandle();
  kept->saved_ = std::move(saved);
  return kept;
}

KvHandle SessionKvCache::Fork(const SessionKv& kept, int num_slots, bool can_be_rebuilt) {
  KvHandle fork = kept.pages_
                      ? Keep(kept.pages_->Fork(num_slots), can_be_rebuilt, kept.is_publishable_)
                      : MakeHandle();
  if (can_be_rebuilt || !kept.saved_) return fork;
  fork->saved_ = kept.saved_->Shrink(num_slots);
  if (!fork->saved_) fork->saved_ = kept.saved_;
  return fork;
}

KvHandle SessionKvCache::Spill(const PageTable& pages, int num_slots) {
  return Keep(std::make_shared<HostKv>(store_, pages.pages(), num_slots));
}

void SessionKvCache::Touch(SessionKv& kept) {
  if (kept.pages_) in_pool_.splice(in_pool_.end(), in_pool_, kept.place_);
}

bool SessionKvCache::Evict() {
  if (in_pool_.empty()) return false;
  SessionKv& oldest = *in_pool_.front();
  if (!oldest.can_be_dropped_ && !oldest.saved_) {
    oldest.saved_ =
        std::make_shared<HostKv>(store_, oldest.pages_->pages(), oldest.pages_->num_tokens());
  }
  TakePages(oldest);
  return true;
}

void SessionKvCache::TakePages(SessionKv& kept) {
  for (const PageId page : kept.pages_->pages()) {
    if (--num_holds_[page] == 0) num_holds_.erase(page);
  }
  kept.pages_.reset();
  in_pool_.erase(kept.place_);
}

int SessionKvCache::NumHolds(PageId page) const {
  const auto holds = num_holds_.find(page);
  return holds == num_holds_.end() ? 0 : holds->second;
}

int SessionKvCache::CountEvictablePages(const KvCache& cache) const {
  return std::ranges::count_if(
      num_holds_, [&](const auto& holds) { return cache.NumHolders(holds.first) == holds.second; });
}

}  // namespace kvrelay
