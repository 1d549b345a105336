#include "common/kv/edit_plan.h"

#include <algorithm>

namespace kvrelay {

EditPlan::EditPlan(const KvEdit& edit, const Provenance& before, int num_slots, int page_size)
    : before_(before) {
  for (const auto [begin, end] : edit.kept) {
    for (int slot = begin; slot < end; ++slot) sources_.push_back(slot);
  }
  after_.has_long_factors = before.has_long_factors;
  PlacePositions(edit, num_slots);
  PlanPages(page_size);

  const int size = std::ssize(sources_);
  int num_unchanged = 0;
  while (num_unchanged < size && sources_[num_unchanged] == num_unchanged &&
         !Turns(num_unchanged)) {
    ++num_unchanged;
  }
  const auto what_is_left_of = [&](int num_leading) {
    num_leading = std::min(num_leading, num_unchanged);
    return num_leading == size && after_.positions.is_plain() ? Provenance::kAll : num_leading;
  };
  after_.num_derived = what_is_left_of(before.num_derived);
  after_.num_unedited = what_is_left_of(before.num_unedited);
  if (before.sinks && before.sinks->num_slots <= num_unchanged) after_.sinks = before.sinks;
}

void EditPlan::PlacePositions(const KvEdit& edit, int num_slots) {
  if (edit.gaps == Gaps::kCompact) return;
  const Positions& old = before_.positions;
  if (edit.gaps == Gaps::kMoveSinks && edit.kept[0].end < edit.kept[1].begin) {
    num_moved_sinks_ = edit.kept[0].size();
    after_.positions.Set(0, old.At(edit.kept[1].begin) - num_moved_sinks_);
  }
  const int size = std::ssize(sources_);
  for (int slot = num_moved_sinks_; slot < size; ++slot) {
    after_.positions.Set(slot, old.At(sources_[slot]));
  }
  after_.positions.Set(size, old.At(num_slots));
}

bool EditPlan::Turns(int slot) const {
  return after_.positions.At(slot) != before_.positions.At(sources_[slot]);
}

void EditPlan::PlanPages(int page_size) {
  const int size = std::ssize(sources_);
  for (int first = 0; first < size; first += page_size) {
    const int end = std::min(size, first + page_size);
    bool is_intact = sources_[first] % page_size == 0;
    for (int slot = first; is_intact && slot < end; ++slot) {
      is_intact = slot >= num_moved_sinks_ && sources_[slot] - sources_[first] == slot - first &&
                  !Turns(slot);
    }
    page_origins_.push_back(is_intact ? sources_[first] / page_size : PageTable::kNewPage);
    for (int slot = first; !is_intact && slot < end; ++slot) {
      if (slot < num_moved_sinks_) continue;
      const SlotMove move{sources_[slot], slot, 1, Turns(slot)};
      SlotMove* const last = moves_.empty() ? nullptr : &moves_.back();
      if (last && last->from + last->count == move.from && last->to + last->count == move.to &&
          last->turns == move.turns) {
        ++last->count;
      } else {
        moves_.push_back(move);
      }
    }
  }
}

std::shared_ptr<const Sinks> EditPlan::SinksOf(const PageTable& sequence,
                                               const KvStore& store) const {
  if (before_.sinks && before_.sinks->num_slots == num_moved_sinks_) return before_.sinks;
  const int64_t layer_floats =
      num_moved_sinks_ * store.geometry().SlotBytes(DType::kF32) / sizeof(float);
  auto sinks = std::make_shared<Sinks>(Sinks{num_moved_sinks_, before_.positions});
  sinks->positions.Truncate(num_moved_sinks_);
  sinks->kv.resize(store.geometry().num_layers * layer_floats);
  for (int layer = 0; layer < store.geometry().num_layers; ++layer) {
    store.Gather({sequence.pages(), layer, 0, num_moved_sinks_}, DType::kF32,
                 &sinks->kv[layer * layer_floats]);
  }
  return sinks;
}

Provenance EditPlan::Apply(PageTable& sequence, KvStore& store,
                           const AttentionSpec& attention) const {
  Provenance after = after_;
  if (num_moved_sinks_ > 0) after.sinks = SinksOf(sequence, store);
  std::vector<KeyTurn> turns;
  for (int slot = 0; slot < num_moved_sinks_; ++slot) {
    turns.push_back({after.sinks->positions.At(slot), after.positions.At(slot)});
  }
  for (const SlotMove& move : moves_) {
    for (int i = 0; move.turns && i < move.count; ++i) {
      turns.push_back({before_.positions.At(move.from + i), after.positions.At(move.to + i)});
    }
  }

  const std::vector<PageId> old_pages(sequence.pages().begin(), sequence.pages().end());
  sequence.Rearrange(page_origins_, std::ssize(sources_));
  store.Rewrite({.old_pages = old_pages,
                 .new_pages = sequence.pages(),
                 .moves = moves_,
                 .num_given = num_moved_sinks_,
                 .given = num_moved_sinks_ > 0 ? after.sinks->kv : std::span<const float>(),
                 .turns = turns,
                 .attention = attention});
  return after;
}

}  // namespace kvrelay
