#include "common/engine/scheduler.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "common/base/units.h"

namespace kvrelay {

void Scheduler::Add(Track& track) {
  const auto rank = [](const Track* t) { return std::tuple(t->priority, t->job, t->choice); };
  tracks_.insert(std::ranges::upper_bound(tracks_, rank(&track), {}, rank), &track);
}

void Scheduler::Remove(Track& track) {
  std::erase(tracks_, &track);
  track.kv.reset();
  track.drafts.reset();
}

StepPlan& Scheduler::Schedule() {
  plan_.copies.clear();
  plan_.restores.clear();
  plan_.admitted.clear();
  plan_.work.clear();

  const int num_importing = std::ranges::count(tracks_, TrackState::kImporting, &Track::state);
  Room room{budget_.max_batch, budget_.max_batch - num_importing, budget_.prefill_chunk};
  for (size_t i = 0; i < tracks_.size() && room.num_seats > 0; ++i) {
    Track& track = *tracks_[i];
    if (track.state == TrackState::kWaiting && !(room.is_admitting && Admit(i, room))) continue;
    room.num_spare_pages += SparePagesFor(track);
    if (track.state == TrackState::kImporting) continue;
    if (track.awaits_edit() || !Grow(i)) {
      room.is_admitting = false;  // or newcomers could take every page that it waits for
      continue;
    }
    --room.num_seats;

    int num_tokens = track.num_wanted_slots() - track.num_slots();
    if (num_tokens > 1) {
      num_tokens = std::min(num_tokens, room.num_prompt_tokens);
      if (track.first_unscored != Track::kNoLimit) {
        // Each further row of logits takes a seat, and half of those are left for newer tracks.
        num_tokens = std::min(num_tokens, 1 + room.num_seats / 2);
        room.num_seats -= std::max(0, num_tokens - 1);
      }
      room.num_prompt_tokens -= num_tokens;
    }
    if (num_tokens > 0) plan_.work.push_back({&track, num_tokens});
  }
  return plan_;
}

bool Scheduler::MakeRoom(const Track& track, absl::FunctionRef<Grant()> attempt) {
  const size_t index = std::ranges::find(tracks_, &track) - tracks_.begin();
  plan_.copies.clear();  // they have been run
  return Insist(index, attempt);
}

// Each choice needs a page to grow into and, among extents, all but one a copy of the prompt.
int64_t Scheduler::SparePagesFor(const Track& track) const {
  const int num_copies = cache_.pool().layout().has_extents() ? track.num_branches - 1 : 0;
  return track.num_branches +
         std::max(0, num_copies) * CeilDiv(track.num_wanted_slots(), cache_.page_size());
}

// The longest start of the track that is in the pool: in the prefix cache, or in its base.
Sequence Scheduler::Resume(Track& track, int num_base_slots) {
  const std::span<const Token> reusable = track.reusable_tokens();
  Sequence matched = cache_.Match(
      reusable.first(std::min<int>(reusable.size(), track.provenance.num_derived)), track.tenant);
  track.is_publishable = true;
  if (matched.num_tokens() >= num_base_slots) return matched;
  KeptKv& base = *track.base;
  if (base.pages() || base.saved()) track.is_publishable = base.pages() && base.is_publishable();
  shelf_.Touch(base);
  return base.pages() ? base.pages()->Fork(num_base_slots) : std::move(matched);
}

bool Scheduler::Admit(size_t index, Room& room) {
  Track& track = *tracks_[index];
  const int num_reusable = std::ssize(track.reusable_tokens()) - track.num_dropped;
  const int num_base_slots = track.base ? std::min(track.num_base_slots, num_reusable) : 0;
  Sequence kv = Resume(track, num_base_slots);
  const bool restores = kv.num_tokens() < num_base_slots && track.base->saved();
  const SlotRange restored = {kv.num_tokens(), restores ? num_base_slots : kv.num_tokens()};
  const int num_new = track.num_wanted_slots() - kv.num_tokens();
  const bool imports = track.import_min &&
                       std::min(num_reusable, track.import_end) - restored.end >= *track.import_min;
  // It waits for a peer and not for this worker, so others may pass it.
  if (imports && room.num_imports <= 0) return false;

  room.is_admitting = false;  // unless it gets in
  // Pages are taken only when work can start: until then, older tracks may publish the prefix.
  if (!imports && room.num_prompt_tokens == 0 && restored.end < track.num_wanted_slots()) {
    return false;
  }
  const int64_t num_spare_pages = room.num_spare_pages + SparePagesFor(track);
  const auto num_lacking = [&] {
    return index == 0 ? 0
                      : kv.PagesToReserve(num_new) + num_spare_pages - cache_.num_available_pages();
  };
  if (num_lacking() > 0 && num_lacking() > shelf_.CountEvictablePages(cache_)) return false;
  while (num_lacking() > 0 && shelf_.Evict()) {
  }
  if (!Insist(index, [&] { return kv.Reserve(num_new, plan_.copies); })) return false;
  track.kv = std::make_shared<Sequence>(std::move(kv));
  track.num_computed = restored.end + track.num_dropped;
  track.state = imports ? TrackState::kImporting : TrackState::kRunning;
  track.import_min.reset();
  room.num_imports -= imports ? 1 : 0;
  room.is_admitting = true;
  if (restores) plan_.restores.push_back({&track, restored});
  plan_.admitted.push_back(&track);
  return true;
}

bool Scheduler::Grow(size_t index) {
  Track& track = *tracks_[index];
  const int num_new = track.num_wanted_slots() - track.kv->num_tokens();
  // A transfer may be reading the page table of a track that has nothing to grow by.
  return num_new <= 0 || Insist(index, [&] { return track.kv->Reserve(num_new, plan_.copies); });
}

// Repeats an attempt to get pages for the track at `index`, at the cost of others.
bool Scheduler::Insist(size_t index, absl::FunctionRef<Grant()> attempt) {
  for (Grant grant = attempt(); grant != Grant::kOk; grant = attempt()) {
    if (grant == Grant::kNoMemory) {
      find_memory_(plan_.copies);
      plan_.copies.clear();
      if (attempt() == Grant::kOk) break;
      if (!plan_.copies.empty()) continue;  // a move has got further, which frees more
    }
    if (!FreeSomeFor(index)) return false;
  }
  return true;
}

// Takes the pages of one holder: of the shelf's oldest, or else of the newest track after `index`.
bool Scheduler::FreeSomeFor(size_t index) {
  if (shelf_.Evict()) return true;
  for (size_t i = tracks_.size() - 1; i > index; --i) {
    Track& victim = *tracks_[i];
    if (victim.state != TrackState::kRunning) continue;
    if (victim.num_slots() > victim.provenance.num_derived) {
      victim.base = shelf_.Spill(*victim.kv, victim.num_slots());
      victim.num_base_slots = victim.num_slots();
    }
    victim.state = TrackState::kWaiting;
    victim.kv.reset();
    victim.drafts.reset();
    victim.num_computed = 0;
    ++num_preemptions_;
    return true;
  }
  return false;
}

}  // namespace kvrelay
