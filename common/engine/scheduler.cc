#include "common/engine/scheduler.h"

#include <algorithm>
#include <tuple>
#include <unordered_map>
#include <utility>

#include "common/base/units.h"

namespace kvrelay {

namespace {

int NumTokensToCompute(const Sequence& track) {
  return track.num_wanted_slots() - track.num_slots();
}

// A track that lacks a single token rides free. The others share the step's prompt tokens.
bool IsPrompt(const Sequence& track) { return NumTokensToCompute(track) > 1; }

// Whether a track that is being admitted may take the pages of one that comes later in the order.
// Among equals it waits instead, as preempting would only swap who does.
bool MayDisplace(const Sequence& track, const Sequence& later) {
  if (later.state != SequenceState::kRunning) return false;
  if (track.place.is_head() || later.level != track.level) return true;
  if (later.tenant != track.tenant) return later.place.in_tenant > track.place.in_tenant;
  const int last_choice = track.place.in_request + std::max(track.num_branches - 1, 0);
  return later.priority != track.priority || later.place.in_request > last_choice;
}

}  // namespace

Scheduler::Scheduler(KvCache& cache, SessionKvCache& shelf, StepBudget budget,
                     FindMemory find_memory)
    : cache_(cache),
      shelf_(shelf),
      budget_(budget),
      find_memory_(std::move(find_memory)),
      num_pages_(cache.num_available_pages() + cache.counts().num_in_use),
      order_(int64_t{num_pages_} * cache.page_size(), budget.prefill_chunk) {}

void Scheduler::Remove(Sequence& track) {
  order_.Remove(track);
  track.kv.reset();
  track.drafts.reset();
}

StepPlan& Scheduler::Schedule() {
  plan_.copies.clear();
  plan_.restores.clear();
  plan_.admitted.clear();
  plan_.work.clear();
  order_.Sort();
  for (auto& [key, queue] : order_.queues()) queue.step = {};

  const int num_importing =
      std::ranges::count(tracks(), SequenceState::kImporting, &Sequence::state);
  Room room{budget_.max_batch, budget_.max_batch - num_importing};
  for (size_t i = 0; i < tracks().size(); ++i) {
    Sequence& track = *tracks()[i];
    // If there are more tenants than seats, all their heads get pages and then take turns.
    const bool takes_turns = track.place.is_head() && track.level == room.last_seated_level;
    if (room.num_seats <= 0 && !takes_turns) break;
    if (track.state == SequenceState::kWaiting && !Admit(i, room)) continue;
    const int64_t num_spare_pages = SparePagesFor(track);
    room.num_held_pages += std::ssize(track.kv->pages());
    room.num_growth_pages += std::min<int64_t>(num_spare_pages, 1);
    track.place.queue->step.num_fork_pages += std::max<int64_t>(num_spare_pages - 1, 0);
    if (track.state == SequenceState::kImporting) continue;
    if (track.awaits_edit() || !Grow(i)) {
      Block(track, /*holds_up_others=*/true, room);
    } else {
      Seat(track, room);
    }
  }
  if (room.num_seats < 0) TrimToBatch();
  GrantPromptTokens();
  SpendPromptTokens();
  for (const auto& [track, num_tokens] : plan_.work) {
    TenantQueue& queue = *track->place.queue;
    queue.last_run = ++num_turns_;
    if (track == queue.head && num_tokens == NumTokensToCompute(*track)) {
      queue.num_blocked_steps = 0;
    }
  }
  order_.EndStep();
  return plan_;
}

// Plans all the tokens that the track could run. SpendPromptTokens() cuts those of prompts down.
void Scheduler::Seat(Sequence& track, Room& room) {
  --room.num_seats;
  room.last_seated_level = track.level;
  int num_tokens = std::min(NumTokensToCompute(track), budget_.prefill_chunk);
  if (IsPrompt(track)) {
    if (track.first_unscored != Sequence::kNoLimit) {
      // Each further row of logits takes a seat, and half of those are left for later tracks.
      num_tokens = std::min(num_tokens, 1 + std::max(room.num_seats, 0) / 2);
      room.num_seats -= num_tokens - 1;
    }
    TenantQueue::Step& step = track.place.queue->step;
    if (step.num_wanted_tokens == 0) step.prompt_priority = track.priority;
    step.num_wanted_tokens += num_tokens;
  }
  if (num_tokens > 0) plan_.work.push_back({&track, num_tokens});
}

// Of the heads, those that ran last sit this step out.
void Scheduler::TrimToBatch() {
  std::ranges::sort(plan_.work, {}, [](const StepPlan::Work& work) {
    const QueuePlace& place = work.track->place;
    return std::tuple(work.track->level, place.in_tenant, place.queue->last_run,
                      place.queue->seniority);
  });
  plan_.work.resize(std::min<size_t>(plan_.work.size(), budget_.max_batch));
  for (auto& [key, queue] : order_.queues()) queue.step.num_wanted_tokens = 0;
  for (auto& [track, num_tokens] : plan_.work) {
    if (track->first_unscored != Sequence::kNoLimit) num_tokens = 1;
    if (IsPrompt(*track)) track->place.queue->step.num_wanted_tokens += num_tokens;
  }
}

// Level by level, tenants get equal shares, and what one does not need goes to the others.
void Scheduler::GrantPromptTokens() {
  prompt_queues_.clear();
  for (auto& [key, queue] : order_.queues()) {
    if (queue.step.num_wanted_tokens > 0) prompt_queues_.push_back(&queue);
  }
  // The smallest demands come first, as they leave something over. If there are fewer tokens than
  // tenants, those that have waited longest get them.
  const bool is_scarce = std::ssize(prompt_queues_) > budget_.prefill_chunk;
  std::ranges::sort(prompt_queues_, {}, [is_scarce](const TenantQueue* queue) {
    return std::tuple(queue->level, is_scarce ? 0 : queue->step.num_wanted_tokens,
                      queue->last_prompt, queue->seniority);
  });
  int num_left = budget_.prefill_chunk;
  for (auto next = prompt_queues_.begin(); next != prompt_queues_.end() && num_left > 0; ++next) {
    TenantQueue& queue = **next;
    const auto level_end =
        std::ranges::upper_bound(next, prompt_queues_.end(), queue.level, {}, &TenantQueue::level);
    const int share = static_cast<int>(CeilDiv(num_left, level_end - next));
    queue.step.num_granted_tokens = std::min(share, queue.step.num_wanted_tokens);
    queue.step.num_short_tokens = queue.step.num_granted_tokens / 2;
    queue.last_prompt = ++num_turns_;
    num_left -= queue.step.num_granted_tokens;
  }
}

// A tenant's prompts go one after another, so that each may find the prefix of the one before. But
// short ones need not wait for long ones: they have first call on half of its tokens.
void Scheduler::SpendPromptTokens() {
  const auto take_short_tokens = [this](const StepPlan::Work& work) {
    int& num_left = work.track->place.queue->step.num_short_tokens;
    const int count = MayPassPrompts(*work.track) ? std::min(work.num_tokens, num_left) : 0;
    num_left -= count;
    return count;
  };
  short_tokens_.clear();
  for (const StepPlan::Work& work : plan_.work) {
    short_tokens_.push_back(IsPrompt(*work.track) ? take_short_tokens(work) : 0);
    work.track->place.queue->step.num_granted_tokens -= short_tokens_.back();
  }
  for (size_t i = 0; i < plan_.work.size(); ++i) {
    auto& [track, num_tokens] = plan_.work[i];
    if (!IsPrompt(*track)) continue;
    int& num_left = track->place.queue->step.num_granted_tokens;
    const int count = std::min(num_tokens - short_tokens_[i], num_left);
    num_left -= count;
    num_tokens = short_tokens_[i] + count;
  }
  std::erase_if(plan_.work, [](const StepPlan::Work& work) { return work.num_tokens == 0; });
}

// Whether it is a request's foremost prompt, short, and as urgent as its tenant's first.
bool Scheduler::MayPassPrompts(const Sequence& track) const {
  const int num_known = track.kv ? track.num_slots() : track.num_base_slots;
  return track.place.in_request == 0 && track.priority == track.place.queue->step.prompt_priority &&
         track.num_wanted_slots() - num_known <= budget_.prefill_chunk / 2;
}

bool Scheduler::MakeRoom(const Sequence& track, absl::FunctionRef<Grant()> attempt) {
  order_.Sort();
  const size_t index = std::ranges::find(tracks(), &track) - tracks().begin();
  plan_.copies.clear();  // they have been run
  return Insist(index, attempt);
}

// Each choice needs a page to grow into and, among extents, all but one a copy of the prompt.
int64_t Scheduler::SparePagesFor(const Sequence& track) const {
  const int num_copies = cache_.pool().layout().has_extents() ? track.num_branches - 1 : 0;
  return track.num_branches +
         std::max(0, num_copies) * CeilDiv(track.num_wanted_slots(), cache_.page_size());
}

// The longest start of the track that is in the pool: in the prefix cache, or in its base.
PageTable Scheduler::Resume(Sequence& track, int num_base_slots) {
  const std::span<const Token> reusable = track.reusable_tokens();
  PageTable matched =
      cache_.Match(reusable.first(std::min<int>(reusable.size(), track.provenance.num_derived)),
                   track.cache_scope());
  track.is_publishable = true;
  if (matched.num_tokens() >= num_base_slots) return matched;
  SessionKv& base = *track.base;
  if (base.pages() || base.saved()) track.is_publishable = base.pages() && base.is_publishable();
  shelf_.Touch(base);
  return base.pages() ? base.pages()->Fork(num_base_slots) : std::move(matched);
}

// Keeps newcomers from taking the pages that the track waits for.
void Scheduler::Block(const Sequence& track, bool holds_up_others, Room& room) {
  TenantQueue& queue = *track.place.queue;
  // A prompt that waits for room for all its choices lets those with fewer pass, until it is first.
  const bool waits_to_fork = !track.kv && !track.place.is_head() && track.num_branches > 1;
  queue.step.max_choices =
      std::min(queue.step.max_choices, waits_to_fork ? track.num_branches - 1 : -1);
  queue.step.is_head_blocked |= track.place.is_head();
  if (!holds_up_others || waits_to_fork) return;
  if (!room.blocked_level) room.blocked_level = track.level;
  if (track.place.is_head() && FairOrder::IsOverdue(queue)) room.lets_heads_pass = false;
}

// The pages that must be available for the track at `index` to start from `kv`: those for its
// tokens, and spare ones so that it is not preempted at once. Its choices and those of its tenant's
// earlier prompts are provided for too, unless they can take their pages from later tracks.
int64_t Scheduler::PagesToAdmit(size_t index, const PageTable& kv, const Room& room) const {
  const Sequence& track = *tracks()[index];
  if (index == 0) return 0;  // it insists, whatever that costs the others
  const int64_t num_own = kv.PagesToReserve(track.num_wanted_slots() - kv.num_tokens());
  const int64_t num_spare = SparePagesFor(track);
  const int64_t num_least = num_own + room.num_growth_pages + std::min<int64_t>(num_spare, 1);
  if (track.place.is_head()) return std::min(num_least, num_pages_ - std::ssize(kv.pages()));
  const int64_t num_most =
      num_own + room.num_growth_pages + num_spare + track.place.queue->step.num_fork_pages;
  if (num_most <= cache_.num_available_pages()) return num_most;
  const bool can_displace =
      std::ranges::any_of(tracks().subspan(index + 1),
                          [&](const Sequence* later) { return MayDisplace(track, *later); });
  return can_displace ? num_least : num_most;
}

// Whether the shelf and the tracks that a newcomer at `index` may displace would free that many.
bool Scheduler::CanFree(size_t index, int64_t num_pages) const {
  if (num_pages <= 0) return true;
  num_pages -= shelf_.CountEvictablePages(cache_);
  std::unordered_map<PageId, int> num_holds;
  for (size_t i = tracks().size() - 1; i > index && num_pages > 0; --i) {
    if (!MayDisplace(*tracks()[index], *tracks()[i])) continue;
    for (const PageId page : tracks()[i]->kv->pages()) {
      if (++num_holds[page] + shelf_.NumHolds(page) == cache_.NumHolders(page)) --num_pages;
    }
  }
  return num_pages <= 0;
}

bool Scheduler::Admit(size_t index, Room& room) {
  Sequence& track = *tracks()[index];
  TenantQueue::Step& step = track.place.queue->step;
  if (track.num_branches > step.max_choices) return false;
  if (room.blocked_level &&
      !(track.place.is_head() && room.lets_heads_pass && track.level == *room.blocked_level)) {
    Block(track, /*holds_up_others=*/false, room);
    return false;
  }
  // Pages are taken only when work can start: until then, earlier tracks may publish the prefix.
  const bool is_behind_prompts = step.num_wanted_tokens >= budget_.prefill_chunk;
  const bool can_compute =
      !is_behind_prompts ||
      (MayPassPrompts(track) && step.num_passing_tokens < budget_.prefill_chunk / 2);
  if (!can_compute && step.waits_for_prompt_tokens) return false;

  const int num_reusable = std::ssize(track.reusable_tokens()) - track.num_dropped;
  const int num_base_slots = track.base ? std::min(track.num_base_slots, num_reusable) : 0;
  PageTable kv = Resume(track, num_base_slots);
  const bool restores = kv.num_tokens() < num_base_slots && track.base->saved();
  const SlotRange restored = {kv.num_tokens(), restores ? num_base_slots : kv.num_tokens()};
  const int num_new = track.num_wanted_slots() - kv.num_tokens();
  const bool imports = track.import_min &&
                       std::min(num_reusable, track.import_end) - restored.end >= *track.import_min;
  // It waits for a peer and not for this worker, so others may pass it. Heads have a reserve, so
  // that one tenant's hand-offs do not hold up another's.
  if (imports && room.num_imports <= (track.place.is_head() ? -budget_.max_batch : 0)) return false;

  const int64_t num_needed = PagesToAdmit(index, kv, room);
  const auto block = [&] {
    // If the tracks before it leave too little, it gains nothing by holding up other tenants.
    Block(track, /*holds_up_others=*/num_needed + room.num_held_pages <= num_pages_, room);
    return false;
  };
  if (!CanFree(index, num_needed - cache_.num_available_pages())) return block();
  if (!imports && !can_compute && restored.end < track.num_wanted_slots()) {
    step.waits_for_prompt_tokens = true;
    return false;
  }
  while (num_needed > cache_.num_available_pages() && FreeSomeFor(index, /*is_newcomer=*/true)) {
  }
  if (!Insist(index, [&] { return kv.Reserve(num_new, plan_.copies); })) return block();
  if (is_behind_prompts && !imports) step.num_passing_tokens += num_new;
  track.kv = std::make_shared<PageTable>(std::move(kv));
  track.num_computed = restored.end + track.num_dropped;
  track.state = imports ? SequenceState::kImporting : SequenceState::kRunning;
  track.import_min.reset();
  room.num_imports -= imports ? 1 : 0;
  if (restores) plan_.restores.push_back({&track, restored});
  plan_.admitted.push_back(&track);
  return true;
}

bool Scheduler::Grow(size_t index) {
  Sequence& track = *tracks()[index];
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
    if (!FreeSomeFor(index, /*is_newcomer=*/false)) return false;
  }
  return true;
}

// Takes the pages of one holder: of the shelf's oldest, or else of the last track after `index`.
bool Scheduler::FreeSomeFor(size_t index, bool is_newcomer) {
  if (shelf_.Evict()) return true;
  for (size_t i = tracks().size() - 1; i > index; --i) {
    Sequence& victim = *tracks()[i];
    if (victim.state != SequenceState::kRunning) continue;
    if (is_newcomer && !MayDisplace(*tracks()[index], victim)) continue;
    if (victim.num_slots() > victim.provenance.num_derived) {
      victim.base = shelf_.Spill(*victim.kv, victim.num_slots());
      victim.num_base_slots = victim.num_slots();
    }
    victim.DropPages();
    ++num_preemptions_;
    return true;
  }
  return false;
}

}  // namespace kvrelay
