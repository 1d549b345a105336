#include "common/engine/batch_planner.h"

#include <algorithm>
#include <memory>
#include <tuple>
#include <utility>

#include "common/engine/sliding_window.h"

namespace kvrelay {
namespace {

// Whether a sequence that is being admitted may take the pages of one that is later in the order.
// Among equals it waits instead, since preempting would only change which of them does.
bool MayDisplace(const Sequence& sequence, const Sequence& later) {
  if (later.state != SequenceState::kRunning) return false;
  if (sequence.place.is_head() || later.level != sequence.level) return true;
  if (later.tenant != sequence.tenant) return later.place.in_tenant > sequence.place.in_tenant;
  const int last_choice = sequence.place.in_call + std::max(sequence.num_branches - 1, 0);
  return later.priority != sequence.priority || later.place.in_call > last_choice;
}

}  // namespace

BatchPlanner::BatchPlanner(KvManager& kv, const EngineLimits& limits, StepBudget budget,
                           ReleaseMemoryFn release_memory)
    : kv_(kv),
      limits_(limits),
      budget_(budget),
      release_memory_(std::move(release_memory)),
      order_(int64_t{kv.num_pages()} * kv.page_size(), budget.prefill_chunk),
      prompt_budget_(budget.prefill_chunk),
      pacer_(budget.token_gap) {}

void BatchPlanner::Remove(Sequence& sequence) {
  order_.Remove(sequence);
  DropPages(sequence);
}

void BatchPlanner::DropPages(Sequence& sequence) {
  sequence.state = SequenceState::kWaiting;
  sequence.table.reset();
  sequence.num_computed = 0;
  sequence.started = {};
  if (sequence.draft_id != kNoDraftId) {
    released_drafts_.push_back(std::exchange(sequence.draft_id, kNoDraftId));
  }
}

void BatchPlanner::TakeReleasedDrafts(std::vector<DraftId>& ids) {
  ids.assign(released_drafts_.begin(), released_drafts_.end());
  released_drafts_.clear();
}

void BatchPlanner::Plan(BatchPlan& plan) {
  plan.admitted.clear();
  plan.work.clear();
  order_.Sort();
  for (auto& [key, queue] : order_.queues()) queue.step = {};

  const int num_importing = std::ranges::count_if(sequences(), &Sequence::is_transferring);
  int num_short = 0;  // The sequences that have pages, and cannot get those that they need.
  Sequence* last_short_export = nullptr;
  Tally tally{budget_.max_batch, budget_.max_batch - num_importing};
  for (size_t i = 0; i < sequences().size(); ++i) {
    Sequence& sequence = *sequences()[i];
    // If there are more tenants than batch slots, all their heads get pages and then take turns.
    const bool takes_turns = sequence.place.is_head() && sequence.level == tally.last_batched_level;
    if (tally.num_batch_slots <= 0 && !takes_turns) break;
    if (sequence.state == SequenceState::kWaiting) {
      if (sequence.is_paused || !Admit(i, tally)) continue;
      plan.admitted.push_back(&sequence);
    }
    const int64_t num_spare_pages = SparePagesFor(sequence);
    tally.num_held_pages += sequence.table->num_held_pages();
    tally.num_growth_pages += std::min<int64_t>(num_spare_pages, 1);
    sequence.place.queue->step.num_fork_pages += std::max<int64_t>(num_spare_pages - 1, 0);
    if (sequence.awaits_import()) continue;
    if (sequence.is_paused || (!sequence.awaits_edit() && Grow(i))) {
      AddToBatch(sequence, tally, plan.work);
    } else {
      Block(sequence, /*holds_up_others=*/true, tally);
      ++num_short;
      if (sequence.state == SequenceState::kExporting) last_short_export = &sequence;
    }
  }
  const bool is_stuck = num_short > 1 && plan.work.empty() && plan.admitted.empty();
  plan.deadlocked_export = is_stuck ? last_short_export : nullptr;
  if (tally.num_batch_slots < 0) TrimToBatch(plan.work);
  prompt_budget_.Divide(order_.queues(), MaxPromptTokens(plan.work), plan.work);
  for (const auto& [sequence, num_tokens, drafts] : plan.work) {
    TenantQueue& queue = *sequence->place.queue;
    queue.last_run = ++num_runs_;
    if (sequence == queue.head && num_tokens == sequence->num_runnable()) {
      queue.num_blocked_steps = 0;
    }
  }
  order_.EndStep();
}

// A step holds fewer prompt tokens than its budget if streams must be protected, or if another
// worker is waiting for the first prompt's residuals.
int BatchPlanner::MaxPromptTokens(std::span<const Work> work) const {
  int num_streams = 0;
  const Sequence* first_prompt = nullptr;
  double largest_share = 0;
  for (const Work& each : work) {
    num_streams += each.sequence->is_stream();
    if (!each.sequence->is_prompt()) continue;
    if (!first_prompt) first_prompt = each.sequence;
    largest_share = std::max(largest_share, each.sequence->layers.ShareOf(limits_.num_layers));
  }
  if (!first_prompt) return 0;
  const std::optional<double> paced = pacer_.TokensFor(num_streams);
  if (!paced) return first_prompt->max_step_tokens;
  return static_cast<int>(std::min<double>(*paced / largest_share, first_prompt->max_step_tokens));
}

void BatchPlanner::Observe(const BatchPlan& plan, Duration elapsed) {
  int num_streams = 0;
  double num_prompt_tokens = 0;
  for (const auto& [sequence, num_tokens, drafts] : plan.work) {
    num_streams += sequence->is_stream();
    if (!sequence->is_prompt()) continue;
    num_prompt_tokens += num_tokens * sequence->layers.ShareOf(limits_.num_layers);
  }
  pacer_.Observe(num_streams, num_prompt_tokens, elapsed);
}

// Plans all the tokens that the sequence could run. The prompt budget cuts prompts down afterwards.
void BatchPlanner::AddToBatch(Sequence& sequence, Tally& tally, std::vector<Work>& work) const {
  --tally.num_batch_slots;
  tally.last_batched_level = sequence.level;
  if (sequence.is_paused) return;  // A pause is short, so the sequence keeps its batch slot.
  int num_tokens = std::min(sequence.num_runnable(), budget_.prefill_chunk);
  if (sequence.is_prompt()) {
    if (sequence.first_unscored != Sequence::kNoLimit) {
      // Each further row of logits takes a batch slot. Half of those are left for later sequences.
      num_tokens = std::min(num_tokens, 1 + std::max(tally.num_batch_slots, 0) / 2);
      tally.num_batch_slots -= num_tokens - 1;
    }
    TenantQueue::Step& step = sequence.place.queue->step;
    if (step.num_wanted_tokens == 0) step.prompt_priority = sequence.priority;
    step.num_wanted_tokens += num_tokens;
  }
  if (num_tokens > 0) work.push_back({&sequence, num_tokens});
}

// There are more heads than batch slots, so those that ran most recently sit this step out.
void BatchPlanner::TrimToBatch(std::vector<Work>& work) {
  std::ranges::sort(work, {}, [](const Work& each) {
    const QueuePlace& place = each.sequence->place;
    return std::tuple(each.sequence->level, place.in_tenant, place.queue->last_run,
                      place.queue->seniority);
  });
  work.resize(std::min<size_t>(work.size(), budget_.max_batch));
  for (auto& [key, queue] : order_.queues()) queue.step.num_wanted_tokens = 0;
  for (auto& [sequence, num_tokens, drafts] : work) {
    if (sequence->first_unscored != Sequence::kNoLimit) num_tokens = 1;
    if (sequence->is_prompt()) sequence->place.queue->step.num_wanted_tokens += num_tokens;
  }
}

bool BatchPlanner::MakeRoom(const Sequence& sequence, absl::FunctionRef<Grant()> attempt) {
  order_.Sort();
  const size_t index = std::ranges::find(sequences(), &sequence) - sequences().begin();
  return AllocateOrPreempt(index, attempt);
}

// Each choice needs a page to grow into. In the contiguous layout, all but one of them also need a
// copy of the prompt.
int64_t BatchPlanner::SparePagesFor(const Sequence& sequence) const {
  const int64_t num_forks = std::max(0, sequence.num_branches - 1);
  return sequence.num_branches + num_forks * kv_.NumPagesCopiedByFork(sequence.num_wanted_slots());
}

// Keeps newcomers from taking the pages that the sequence waits for.
void BatchPlanner::Block(const Sequence& sequence, bool holds_up_others, Tally& tally) {
  TenantQueue& queue = *sequence.place.queue;
  // A prompt that waits for room for all its choices lets those with fewer pass, until it is first.
  const bool waits_to_fork =
      !sequence.table && !sequence.place.is_head() && sequence.num_branches > 1;
  queue.step.max_choices =
      std::min(queue.step.max_choices, waits_to_fork ? sequence.num_branches - 1 : -1);
  queue.step.is_head_blocked |= sequence.place.is_head();
  if (!holds_up_others || waits_to_fork) return;
  if (!tally.blocked_level) tally.blocked_level = sequence.level;
  if (sequence.place.is_head() && FairOrder::IsOverdue(queue)) tally.lets_heads_pass = false;
}

// Returns how many pages must be available for the sequence at `index` to start from `table`. It
// needs pages for its tokens, and spare ones so that it is not preempted at once. Its choices and
// those of its tenant's earlier prompts are provided for too, unless they can take their pages from
// later sequences.
int64_t BatchPlanner::PagesToAdmit(size_t index, const PageTable& table, const Tally& tally) const {
  const Sequence& sequence = *sequences()[index];
  if (index == 0) return 0;  // The first in the order preempts as many others as it must.
  const int64_t num_own = table.PagesToReserve(sequence.num_wanted_slots() - table.num_tokens());
  const int64_t num_spare = SparePagesFor(sequence);
  const int64_t num_least = num_own + tally.num_growth_pages + std::min<int64_t>(num_spare, 1);
  if (sequence.place.is_head()) {
    return std::min(num_least, int64_t{kv_.num_pages()} - table.num_held_pages());
  }
  const int64_t num_most =
      num_own + tally.num_growth_pages + num_spare + sequence.place.queue->step.num_fork_pages;
  if (num_most <= kv_.num_available_pages()) return num_most;
  const bool can_displace =
      std::ranges::any_of(sequences().subspan(index + 1),
                          [&](const Sequence* later) { return MayDisplace(sequence, *later); });
  return can_displace ? num_least : num_most;
}

// Whether idle sessions, and the sequences that a newcomer at `index` may displace, would free that
// many pages.
bool BatchPlanner::CanFree(size_t index, int64_t num_pages) {
  if (num_pages <= 0) return true;
  victims_.clear();
  for (size_t i = sequences().size() - 1; i > index; --i) {
    const Sequence& later = *sequences()[i];
    if (MayDisplace(*sequences()[index], later)) victims_.push_back(later.table.get());
  }
  return kv_.CanFree(num_pages, victims_);
}

// Says which window pages `table` needs for an import or a load, and returns the first slot of
// those that are to be written. Returns nullopt if the pool has no room for the import.
std::optional<int> BatchPlanner::AimTransfer(const Sequence& sequence, bool loads,
                                             PageTable& table) const {
  if (limits_.window_size == 0) return 0;
  const int num_loaded = sequence.num_loadable() - sequence.num_loadable() % limits_.page_size;
  const int first = loads ? AimWindow(sequence, num_loaded, /*margin=*/0, limits_, table)
                          : AimWindow(sequence, sequence.num_importable(), limits_.window_margin(),
                                      limits_, table);

  // A sequence is sure to fit the pool with one window, but not with the old one beside the new.
  const int num_new = sequence.num_wanted_slots() - table.num_tokens();
  const bool has_room = table.num_held_pages() + table.PagesToReserve(num_new) <= kv_.num_pages();
  const bool has_source = !loads && !sequence.is_export();
  // A source that skips no page may leave layers or tokens to this worker, which needs the old one.
  if (has_source && first <= table.num_tokens())
    return has_room ? std::optional(first) : std::nullopt;
  // Otherwise it serves only to offer a session's history.
  if (!has_room || !has_source || !sequence.base)
    table.window().ReleaseBefore(first / limits_.page_size);
  return first;
}

bool BatchPlanner::Admit(size_t index, Tally& tally) {
  Sequence& sequence = *sequences()[index];
  const bool is_head = sequence.place.is_head();
  TenantQueue::Step& step = sequence.place.queue->step;
  if (sequence.num_branches > step.max_choices) return false;
  if (tally.blocked_level &&
      !(is_head && tally.lets_heads_pass && sequence.level == *tally.blocked_level)) {
    Block(sequence, /*holds_up_others=*/false, tally);
    return false;
  }
  // Pages are taken only when work can start. Until then, earlier prompts may publish the prefix.
  const bool is_behind_prompts = step.num_wanted_tokens >= budget_.prefill_chunk;
  const bool can_compute =
      !is_behind_prompts ||
      (prompt_budget_.MayPass(sequence) && step.num_passing_tokens < budget_.prefill_chunk / 2);
  if (!can_compute && step.waits_for_prompt_tokens) return false;

  const int num_reusable = std::ssize(sequence.reusable_tokens()) - sequence.num_dropped;
  const int num_base_slots = sequence.base ? std::min(sequence.num_base_slots, num_reusable) : 0;
  ReusedKv reused = kv_.Reuse(sequence.reusable_tokens(), sequence.tenant, sequence.provenance,
                              sequence.base.get(), num_base_slots, sequence.first_kept_slot);
  const int num_ready = reused.swapped.end;
  const int num_new = sequence.num_wanted_slots() - reused.table.num_tokens();
  bool imports =
      sequence.import_min &&
      sequence.num_importable() - sequence.num_dropped - num_ready >= *sequence.import_min;
  // Loaded pages must be able to enter the prefix cache, where the next admission finds them.
  const bool loads = num_ready == reused.table.num_tokens() && num_ready % kv_.page_size() == 0 &&
                     !sequence.provenance.is_foreign &&
                     sequence.num_loadable() >= num_ready + kv_.page_size();
  // A sequence without an import slot waits for a peer and not for this worker, so others may pass
  // it. Heads have slots in reserve, so that one tenant's hand-offs do not hold up another's.
  if ((imports || loads) && tally.num_import_slots <= (is_head ? -budget_.max_batch : 0)) {
    return false;
  }

  const std::optional<int> first_window_slot =
      imports || loads ? AimTransfer(sequence, loads, reused.table) : std::nullopt;
  if (!first_window_slot) {
    imports = false;
    SlideWindow(sequence, num_ready, limits_, reused.table);
  }
  const int64_t num_needed = PagesToAdmit(index, reused.table, tally);
  const auto block = [&] {
    // If the sequences before it leave too little, it gains nothing by holding up other tenants.
    const bool could_fit = num_needed + tally.num_held_pages <= kv_.num_pages();
    Block(sequence, /*holds_up_others=*/could_fit, tally);
    return false;
  };
  if (!CanFree(index, num_needed - kv_.num_available_pages())) return block();
  if (!imports && !can_compute && num_ready < sequence.num_wanted_slots()) {
    step.waits_for_prompt_tokens = true;
    return false;
  }
  while (num_needed > kv_.num_available_pages() && FreeSomePages(index, /*is_newcomer=*/true)) {
  }
  if (!AllocateOrPreempt(index, [&] { return reused.table.Reserve(num_new); })) return block();

  if (reused.swapped.size() > 0) {
    kv_.SwapIn(*sequence.base, reused.swapped, reused.table, sequence.request);
  }
  if (is_behind_prompts && !imports) step.num_passing_tokens += num_new;
  if (imports || loads) --tally.num_import_slots;
  sequence.table = std::make_shared<PageTable>(std::move(reused.table));
  sequence.num_computed = num_ready + sequence.num_dropped;
  sequence.first_transferred_window_slot = first_window_slot.value_or(0);
  sequence.snapshots.branch = reused.num_known_tokens;
  if (loads) {
    sequence.state = SequenceState::kLoading;
    return true;
  }
  sequence.state = imports ? SequenceState::kImporting : SequenceState::kRunning;
  sequence.import_min.reset();
  sequence.load_end = 0;
  return true;
}

bool BatchPlanner::Grow(size_t index) {
  Sequence& sequence = *sequences()[index];
  if (!sequence.is_transferring()) {
    SlideWindow(sequence, sequence.num_slots(), limits_, *sequence.table);
  }
  // A transfer may be reading the page table. Reserve(0) then only adds window pages that the
  // transfer has yet to reach.
  const int num_new = std::max(0, sequence.num_wanted_slots() - sequence.table->num_tokens());
  return AllocateOrPreempt(index, [&] { return sequence.table->Reserve(num_new); });
}

// Repeats an attempt to get pages for the sequence at `index`, at the cost of others.
bool BatchPlanner::AllocateOrPreempt(size_t index, absl::FunctionRef<Grant()> attempt) {
  for (Grant grant = attempt(); grant != Grant::kOk; grant = attempt()) {
    if (grant == Grant::kNoMemory) {
      release_memory_();
      if (attempt() == Grant::kOk) break;
      // More pages have moved to a new extent, so the memory of the old ones can be released.
      if (kv_.has_ops()) continue;
    }
    if (!FreeSomePages(index, /*is_newcomer=*/false)) return false;
  }
  return true;
}

// Takes the pages of the least recently used idle session, or else preempts the last sequence
// after `index`. Returns false if there is neither.
bool BatchPlanner::FreeSomePages(size_t index, bool is_newcomer) {
  if (kv_.EvictSession()) return true;
  for (size_t i = sequences().size() - 1; i > index; --i) {
    Sequence& victim = *sequences()[i];
    if (victim.state != SequenceState::kRunning) continue;
    if (is_newcomer && !MayDisplace(*sequences()[index], victim)) continue;
    if (!victim.provenance.CanRebuild(victim.num_slots())) {
      victim.base = kv_.SwapOut(*victim.table, victim.num_slots());
      victim.num_base_slots = victim.num_slots();
    }
    DropPages(victim);
    ++num_preemptions_;
    return true;
  }
  return false;
}

}  // namespace kvrelay
