#include "common/kv/edit_plan.h"

#include <algorithm>

namespace kvrelay {

EditPlan::EditPlan(const KvEdit& edit, const Provenance& before, int num_slots, int page_size) {
  for (const auto [begin, end] : edit.kept) {
    for (int slot = begin; slot < end; ++slot) sources_.push_back(slot);
  }
  PlacePositions(edit, before.positions, num_slots);
  PlanPages(before.positions, page_size);
  PlanProvenance(before);
  PlanRotations(before.positions);
}

void EditPlan::PlacePositions(const KvEdit& edit, const Positions& before, int num_slots) {
  if (edit.gaps == Gaps::kCompact) return;
  if (edit.gaps == Gaps::kMoveSinks && edit.kept[0].end < edit.kept[1].begin) {
    num_moved_sinks_ = edit.kept[0].size();
    after_.positions.Set(0, before.At(edit.kept[1].begin) - num_moved_sinks_);
  }
  const int size = std::ssize(sources_);
  for (int slot = num_moved_sinks_; slot < size; ++slot) {
    after_.positions.Set(slot, before.At(sources_[slot]));
  }
  after_.positions.Set(size, before.At(num_slots));
}

bool EditPlan::ChangesPosition(int slot, const Positions& before) const {
  return after_.positions.At(slot) != before.At(sources_[slot]);
}

void EditPlan::PlanPages(const Positions& before, int page_size) {
  for (int first = 0; first < num_slots(); first += page_size) {
    const int end = std::min(num_slots(), first + page_size);
    bool is_intact = sources_[first] % page_size == 0;
    for (int slot = first; is_intact && slot < end; ++slot) {
      is_intact = slot >= num_moved_sinks_ && sources_[slot] - sources_[first] == slot - first &&
                  !ChangesPosition(slot, before);
    }
    page_origins_.push_back(is_intact ? sources_[first] / page_size : kNewPage);
    if (is_intact) continue;
    for (int slot = std::max(first, num_moved_sinks_); slot < end; ++slot) {
      const SlotMove move{sources_[slot], slot, 1, ChangesPosition(slot, before)};
      SlotMove* const last = moves_.empty() ? nullptr : &moves_.back();
      if (last && last->from + last->count == move.from && last->to + last->count == move.to &&
          last->rotates == move.rotates) {
        ++last->count;
      } else {
        moves_.push_back(move);
      }
    }
  }
}

void EditPlan::PlanProvenance(const Provenance& before) {
  int num_unchanged = 0;
  while (num_unchanged < num_slots() && sources_[num_unchanged] == num_unchanged &&
         !ChangesPosition(num_unchanged, before.positions)) {
    ++num_unchanged;
  }
  const auto what_is_left_of = [&](int num_leading) {
    num_leading = std::min(num_leading, num_unchanged);
    const bool is_whole = num_leading == num_slots() && after_.positions.is_plain();
    return is_whole ? Provenance::kAll : num_leading;
  };
  after_.num_derived = what_is_left_of(before.num_derived);
  after_.num_unedited = what_is_left_of(before.num_unedited);
  after_.has_long_factors = before.has_long_factors;
  after_.is_foreign = before.is_foreign;

  if (num_moved_sinks_ == 0) {
    if (before.sinks && before.sinks->num_slots <= num_unchanged) after_.sinks = before.sinks;
  } else if (before.sinks && before.sinks->num_slots == num_moved_sinks_) {
    after_.sinks = before.sinks;
  } else {
    sinks_to_fill_ = std::make_shared<Sinks>(Sinks{num_moved_sinks_, before.positions});
    sinks_to_fill_->positions.Truncate(num_moved_sinks_);
    after_.sinks = sinks_to_fill_;
  }
}

void EditPlan::PlanRotations(const Positions& before) {
  for (int slot = 0; slot < num_moved_sinks_; ++slot) {
    rotations_.push_back({after_.sinks->positions.At(slot), after_.positions.At(slot)});
  }
  for (const SlotMove& move : moves_) {
    for (int i = 0; move.rotates && i < move.count; ++i) {
      rotations_.push_back({before.At(move.from + i), after_.positions.At(move.to + i)});
    }
  }
}

}  // namespace kvrelay
