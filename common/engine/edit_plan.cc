#include "common/engine/edit_plan.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace kvrelay {
namespace {

// Takes keys from one position to another. Whatever magnitude RoPE gave them, they keep.
class KeyTurner {
 public:
  explicit KeyTurner(const AttentionSpec& attention)
      : attention_(attention), half_(static_cast<int>(attention.rope_frequencies.size())) {}

  void AddSlot(int from_position, int to_position) {
    for (int i = 0; i < half_; ++i) {
      const double angle =
          attention_.RopeAngle(to_position, i) - attention_.RopeAngle(from_position, i);
      cosines_.push_back(static_cast<float>(std::cos(angle)));
      sines_.push_back(static_cast<float>(std::sin(angle)));
    }
  }

  // `keys` is [count, num_kv_heads, head_dim], for the slots that were added from `first` on.
  void Turn(int64_t first, int count, float* keys) const {
    for (int64_t slot = first; slot < first + count; ++slot) {
      const float* cosines = &cosines_[slot * half_];
      const float* sines = &sines_[slot * half_];
      for (int head = 0; head < attention_.num_kv_heads; ++head, keys += attention_.head_dim) {
        for (int i = 0; i < half_; ++i) {
          const float x = keys[i], y = keys[i + half_];
          keys[i] = x * cosines[i] - y * sines[i];
          keys[i + half_] = y * cosines[i] + x * sines[i];
        }
      }
    }
  }

 private:
  const AttentionSpec& attention_;
  const int half_;
  std::vector<float> cosines_;
  std::vector<float> sines_;
};

int64_t FloatsPerSlot(const KvGeometry& geometry) {
  return geometry.SlotBytes(DType::kF32) / sizeof(float);
}

}  // namespace

EditPlan::EditPlan(const KvEdit& edit, const Provenance& before, int num_slots, int page_size)
    : before_(before) {
  for (const auto [begin, end] : edit.kept) {
    for (int slot = begin; slot < end; ++slot) sources_.push_back(slot);
  }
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
    page_origins_.push_back(is_intact ? sources_[first] / page_size : Sequence::kNewPage);
    for (int slot = first; !is_intact && slot < end; ++slot) {
      if (slot < num_moved_sinks_) continue;
      const Move move{sources_[slot], slot, 1, Turns(slot)};
      Move* const last = moves_.empty() ? nullptr : &moves_.back();
      if (last && last->from + last->count == move.from && last->to + last->count == move.to &&
          last->turns == move.turns) {
        ++last->count;
      } else {
        moves_.push_back(move);
      }
    }
  }
}

std::shared_ptr<const Sinks> EditPlan::SinksOf(const Sequence& sequence,
                                               const KvStore& store) const {
  if (before_.sinks && before_.sinks->num_slots == num_moved_sinks_) return before_.sinks;
  const int64_t layer_floats = num_moved_sinks_ * FloatsPerSlot(store.geometry());
  auto sinks = std::make_shared<Sinks>(Sinks{num_moved_sinks_, before_.positions});
  sinks->positions.Truncate(num_moved_sinks_);
  sinks->kv.resize(store.geometry().num_layers * layer_floats);
  for (int layer = 0; layer < store.geometry().num_layers; ++layer) {
    store.Gather({sequence.pages(), layer, 0, num_moved_sinks_}, DType::kF32,
                 &sinks->kv[layer * layer_floats]);
  }
  return sinks;
}

Provenance EditPlan::Apply(Sequence& sequence, KvStore& store,
                           const AttentionSpec& attention) const {
  Provenance after = after_;
  if (num_moved_sinks_ > 0) after.sinks = SinksOf(sequence, store);
  KeyTurner turner(attention);
  for (int slot = 0; slot < num_moved_sinks_; ++slot) {
    turner.AddSlot(after.sinks->positions.At(slot), after.positions.At(slot));
  }
  int num_written = num_moved_sinks_;
  for (const Move& move : moves_) {
    for (int i = 0; move.turns && i < move.count; ++i) {
      turner.AddSlot(before_.positions.At(move.from + i), after.positions.At(move.to + i));
    }
    num_written += move.count;
  }

  const std::vector<PageId> old_pages(sequence.pages().begin(), sequence.pages().end());
  sequence.Rearrange(page_origins_, std::ssize(sources_));

  // New pages may be old ones, so all of a layer is read before any of it is written. Slots that do
  // not turn travel in their own type, and keep every byte.
  const KvGeometry& geometry = store.geometry();
  const auto type_of = [&](const Move& move) { return move.turns ? DType::kF32 : geometry.dtype; };
  const int64_t slot_floats = std::max<int64_t>(
      FloatsPerSlot(geometry), geometry.SlotBytes(geometry.dtype) / sizeof(float) + 1);
  const int64_t sink_floats = num_moved_sinks_ * FloatsPerSlot(geometry);
  std::vector<float> buffer(num_written * slot_floats);
  for (int layer = 0; layer < geometry.num_layers; ++layer) {
    float* block = buffer.data() + sink_floats;
    int num_turned = num_moved_sinks_;
    for (const Move& move : moves_) {
      store.Gather({old_pages, layer, move.from, move.count}, type_of(move), block);
      if (move.turns)
        turner.Turn(std::exchange(num_turned, num_turned + move.count), move.count, block);
      block += move.count * slot_floats;
    }
    if (num_moved_sinks_ > 0) {
      std::copy_n(&after.sinks->kv[layer * sink_floats], sink_floats, buffer.data());
      turner.Turn(0, num_moved_sinks_, buffer.data());
      store.Scatter({sequence.pages(), layer, 0, num_moved_sinks_}, DType::kF32, buffer.data());
    }
    block = buffer.data() + sink_floats;
    for (const Move& move : moves_) {
      store.Scatter({sequence.pages(), layer, move.to, move.count}, type_of(move), block);
      block += move.count * slot_floats;
    }
  }
  return after;
}

}  // namespace kvrelay
