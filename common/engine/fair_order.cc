#include "common/engine/fair_order.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "common/base/units.h"

namespace kvrelay {
namespace {

// A head that needs more than its share of the pool gets a turn after this many steps, or after one
// step for each of its tokens if that is more. Recomputing then takes a small part of the time.
constexpr int kMinWaitSteps = 256;
// A turn lasts for this many steps after the head has caught up.
constexpr int kTurnSteps = 32;

uint64_t CallOf(const Sequence& sequence) {
  return sequence.call == kNoCall ? sequence.request : sequence.call;
}

}  // namespace

void FairOrder::Add(Sequence& sequence) {
  TenantQueue& queue = queues_[{sequence.level, sequence.tenant}];
  if (++queue.num_sequences == 1) {
    queue.level = sequence.level;
    queue.seniority = ++last_seniority_;
  }
  sequence.place = {&queue};
  sequences_.push_back(&sequence);
  is_sorted_ = false;
}

void FairOrder::Remove(Sequence& sequence) {
  if (std::erase(sequences_, &sequence) == 0) return;
  if (--sequence.place.queue->num_sequences == 0) queues_.erase({sequence.level, sequence.tenant});
  sequence.place = {};
  is_sorted_ = false;
}

void FairOrder::Sort() {
  if (std::exchange(is_sorted_, true)) return;
  NumberWithinCalls();
  NumberWithinTenants();
  if (queues_.size() == 1) return;
  std::ranges::sort(sequences_, {}, [](const Sequence* s) {
    return std::tuple(s->level, s->place.in_tenant, s->place.queue->seniority);
  });
}

void FairOrder::NumberWithinCalls() {
  std::ranges::sort(sequences_, {}, [](const Sequence* s) {
    return std::tuple(s->place.queue->seniority, CallOf(*s), s->priority, s->request, s->choice);
  });
  for (const Sequence* previous = nullptr; Sequence * sequence : sequences_) {
    const bool goes_on = previous && previous->place.queue == sequence->place.queue &&
                         CallOf(*previous) == CallOf(*sequence);
    sequence->place.in_call = goes_on ? previous->place.in_call + 1 : 0;
    previous = sequence;
  }
}

void FairOrder::NumberWithinTenants() {
  std::ranges::sort(sequences_, {}, [](const Sequence* s) {
    return std::tuple(s->place.queue->seniority, s->priority, s->place.in_call, s->request);
  });
  for (const Sequence* previous = nullptr; Sequence * sequence : sequences_) {
    const bool goes_on = previous && previous->place.queue == sequence->place.queue;
    sequence->place.in_tenant = goes_on ? previous->place.in_tenant + 1 : 0;
    if (!goes_on) sequence->place.queue->head = sequence;
    previous = sequence;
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
    if (queue.level != blocked.level || queue.seniority >= blocked.seniority ||
        !queue.head->table || IsWithinShare(queue)) {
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
