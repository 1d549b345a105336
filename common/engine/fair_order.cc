#include "common/engine/fair_order.h"

#include <algorithm>
#include <tuple>

#include "common/base/units.h"

namespace kvrelay {
namespace {

// A head that needs more than its share of the pool gets a turn after this many steps, or after a
// step for each of its tokens, so that recomputing takes a small part of the time.
constexpr int kMinWaitSteps = 256;
// A turn lasts for this many steps after the head has caught up.
constexpr int kTurnSteps = 32;

uint64_t RequestOf(const Sequence& track) {
  return track.request == kSoleJob ? track.job : track.request;
}

}  // namespace

void FairOrder::Add(Sequence& track) {
  TenantQueue& queue = queues_[{track.level, track.tenant}];
  if (++queue.num_tracks == 1) {
    queue.level = track.level;
    queue.seniority = ++last_seniority_;
  }
  track.place = {&queue};
  tracks_.push_back(&track);
  is_sorted_ = false;
}

void FairOrder::Remove(Sequence& track) {
  if (std::erase(tracks_, &track) == 0) return;
  if (--track.place.queue->num_tracks == 0) queues_.erase({track.level, track.tenant});
  track.place = {};
  is_sorted_ = false;
}

void FairOrder::Sort() {
  if (std::exchange(is_sorted_, true)) return;
  NumberWithinRequests();
  NumberWithinTenants();
  if (queues_.size() == 1) return;
  std::ranges::sort(tracks_, {}, [](const Sequence* t) {
    return std::tuple(t->level, t->place.in_tenant, t->place.queue->seniority);
  });
}

void FairOrder::NumberWithinRequests() {
  std::ranges::sort(tracks_, {}, [](const Sequence* t) {
    return std::tuple(t->place.queue->seniority, RequestOf(*t), t->priority, t->job, t->choice);
  });
  for (const Sequence* previous = nullptr; Sequence * track : tracks_) {
    const bool goes_on = previous && previous->place.queue == track->place.queue &&
                         RequestOf(*previous) == RequestOf(*track);
    track->place.in_request = goes_on ? previous->place.in_request + 1 : 0;
    previous = track;
  }
}

void FairOrder::NumberWithinTenants() {
  std::ranges::sort(tracks_, {}, [](const Sequence* t) {
    return std::tuple(t->place.queue->seniority, t->priority, t->place.in_request, t->job);
  });
  for (const Sequence* previous = nullptr; Sequence * track : tracks_) {
    const bool goes_on = previous && previous->place.queue == track->place.queue;
    track->place.in_tenant = goes_on ? previous->place.in_tenant + 1 : 0;
    if (!goes_on) track->place.queue->head = track;
    previous = track;
  }
}

bool FairOrder::IsOverdue(const TenantQueue& queue) {
  return queue.num_blocked_steps >= std::max(kMinWaitSteps, queue.head->num_wanted_slots());
}

bool FairOrder::IsWithinShare(const TenantQueue& queue) const {
  return queue.head->num_wanted_slots() * std::ssize(queues_) <= num_slots_;
}

void FairOrder::EndStep() {
  ++step_;
  TenantQueue* overdue = nullptr;
  const TenantQueue* entitled = nullptr;
  for (auto& [key, queue] : queues_) {
    if (!queue.step.is_head_blocked) continue;
    ++queue.num_blocked_steps;
    if (IsOverdue(queue) && (!overdue || queue.num_blocked_steps > overdue->num_blocked_steps)) {
      overdue = &queue;
    }
    if (!entitled && IsWithinShare(queue)) entitled = &queue;
  }
  if (step_ < turn_end_) return;
  if (overdue && overdue->seniority != first_seniority_) {
    Promote(*overdue);
  } else if (entitled) {
    DemoteLargestBefore(*entitled);
  }
}

void FairOrder::Promote(TenantQueue& queue) {
  queue.seniority = --first_seniority_;
  const int64_t num_chunks = CeilDiv(queue.head->num_wanted_slots(), prefill_chunk_);
  turn_end_ = step_ + num_chunks * std::ssize(queues_) + kTurnSteps;
  is_sorted_ = false;
}

void FairOrder::DemoteLargestBefore(const TenantQueue& blocked) {
  TenantQueue* largest = nullptr;
  for (auto& [key, queue] : queues_) {
    if (queue.level != blocked.level || queue.seniority >= blocked.seniority || !queue.head->kv ||
        IsWithinShare(queue)) {
      continue;
    }
    if (!largest || queue.head->num_wanted_slots() > largest->head->num_wanted_slots()) {
      largest = &queue;
    }
  }
  if (!largest) return;
  largest->seniority = ++last_seniority_;
  is_sorted_ = false;
}

}  // namespace kvrelay
