#include "common/engine/scheduler.h"

#include <algorithm>
#include <utility>

namespace kvrelay {

void Scheduler::Add(Track& track) {
  const auto age = [](const Track* t) { return std::pair(t->job, t->choice); };
  tracks_.insert(std::ranges::upper_bound(tracks_, age(&track), {}, age), &track);
}

void Scheduler::Remove(Track& track) {
  std::erase(tracks_, &track);
  track.kv.reset();
}

const StepPlan& Scheduler::Schedule() {
  plan_.copies.clear();
  plan_.admitted.clear();
  plan_.work.clear();

  const int num_importing = std::ranges::count(tracks_, TrackState::kImporting, &Track::state);
  Room room{budget_.max_batch, budget_.max_batch - num_importing, budget_.prefill_chunk};
  for (size_t i = 0; i < tracks_.size() && room.num_seats > 0; ++i) {
    Track& track = *tracks_[i];
    if (track.state == TrackState::kWaiting && !(room.is_admitting && Admit(i, room))) continue;
    room.num_spare_pages += track.num_branches;
    if (track.state == TrackState::kImporting) continue;
    if (!Grow(i)) {
      room.is_admitting = false;  // or newcomers could take every page that it waits for
      continue;
    }
    --room.num_seats;

    int num_tokens = track.num_missing();
    if (num_tokens > 1) {
      num_tokens = std::min(num_tokens, room.num_prompt_tokens);
      room.num_prompt_tokens -= num_tokens;
    }
    if (num_tokens > 0) plan_.work.push_back({&track, num_tokens});
  }
  return plan_;
}

bool Scheduler::Admit(size_t index, Room& room) {
  Track& track = *tracks_[index];
  Sequence kv = cache_.Match(track.reusable_tokens());
  const int num_cached = kv.num_tokens();
  const int num_new = std::ssize(track.tokens) - num_cached;
  const bool imports =
      track.import_min && std::ssize(track.reusable_tokens()) - num_cached >= *track.import_min;
  // It waits for a peer and not for this worker, so others may pass it.
  if (imports && room.num_imports <= 0) return false;

  room.is_admitting = false;  // unless it gets in
  // Pages are taken only when work can start: until then, older tracks may publish the prefix.
  if (!imports && room.num_prompt_tokens == 0) return false;
  const int num_pages = kv.PagesToReserve(num_new) + room.num_spare_pages + track.num_branches;
  if (index > 0 && num_pages > cache_.num_available_pages()) return false;
  while (!kv.Reserve(num_new, plan_.copies)) {
    if (!PreemptNewerThan(index)) return false;
  }
  track.kv = std::make_shared<Sequence>(std::move(kv));
  track.num_computed = num_cached;
  track.state = imports ? TrackState::kImporting : TrackState::kRunning;
  track.import_min.reset();
  room.num_imports -= imports ? 1 : 0;
  room.is_admitting = true;
  plan_.admitted.push_back(&track);
  return true;
}

bool Scheduler::Grow(size_t index) {
  Track& track = *tracks_[index];
  const int num_new = std::ssize(track.tokens) - track.kv->num_tokens();
  // A transfer may be reading the page table of a track that has nothing to grow by.
  while (num_new > 0 && !track.kv->Reserve(num_new, plan_.copies)) {
    if (!PreemptNewerThan(index)) return false;
  }
  return true;
}

bool Scheduler::PreemptNewerThan(size_t index) {
  for (size_t i = tracks_.size() - 1; i > index; --i) {
    Track& victim = *tracks_[i];
    if (victim.state != TrackState::kRunning) continue;
    victim.state = TrackState::kWaiting;
    victim.kv.reset();
    victim.num_computed = 0;
    victim.is_publishable = true;
    ++num_preemptions_;
    return true;
  }
  return false;
}

}  // namespace kvrelay
