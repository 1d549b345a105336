#include "common/engine/engine.h"

#include <algorithm>
#include <future>

#include "common/base/refusals.h"
#include "common/base/status.h"
#include "common/base/units.h"
#include "common/kv/edit_plan.h"
#include "common/runtime/pass_runner.h"

namespace kvrelay {
namespace {

// Free pages keep their memory for the next request until the engine has been idle this long.
constexpr std::chrono::seconds kIdleTime(1);

// Counting the shelf's pages takes too long for every step.
constexpr std::chrono::milliseconds kShelfCountPeriod(250);

constexpr std::chrono::minutes kMemoryWarningPeriod(1);

std::unique_ptr<Speculator> MakeSpeculator(const EngineOptions& options,
                                           std::optional<DraftModel> draft) {
  if (options.max_drafts == 0) return nullptr;
  std::unique_ptr<ModelDrafter> drafter;
  if (draft) {
    drafter = std::make_unique<ModelDrafter>(draft->model, draft->store,
                                             options.budget.prefill_chunk, options.kv_idle_time);
  }
  return std::make_unique<Speculator>(std::move(drafter), options.budget.max_batch,
                                      options.ignores_draft_costs);
}

}  // namespace

PassLimits EngineOptions::LargestPass(const ModelInfo& model, int page_size) const {
  const int num_drafts = std::min(kMaxStepDrafts, max_drafts * budget.max_batch);
  return {.num_rows = std::max(PassRunner::kWarmUpTokens,
                               std::max(budget.prefill_chunk, num_drafts) + budget.max_batch),
          .num_sequences = budget.max_batch + num_drafts,
          .num_pages = budget.max_batch * CeilDiv(ContextOf(model), page_size) + num_drafts};
}

Engine::Engine(Model& model, KvStore& store, const EngineOptions& options,
               std::optional<DraftModel> draft)
    : model_(model),
      store_(store),
      limits_{.vocab_size = model.info().vocab_size,
              .max_context = options.ContextOf(model.info()),
              .page_size = store.geometry().page_size,
              .num_pages = store.num_pages(),
              .original_context = model.info().original_context()},
      max_queue_time_(options.max_queue_time),
      prefill_chunk_(options.budget.prefill_chunk),
      warn_(options.warn),
      pool_(store, options.kv_idle_time, options.pool_knobs),
      speculator_(MakeSpeculator(options, draft)),
      shelf_(store, mailbox_),
      scheduler_(cache_, shelf_, options.budget,
                 [this](std::span<const PageCopy> copies) { FindMemory(copies); }),
      passes_(std::make_unique<PassRunner>(
          model, store, static_cast<JobHost&>(*this),
          [this](const Sequence& track) -> Job& { return JobOf(track); }, speculator_.get(),
          options.max_drafts)),
      stats_{.pages = cache_.counts()},
      quota_(options.max_jobs) {
  if (draft && speculator_) pools_.push_back(&speculator_->drafter()->pool());
}

Engine::~Engine() {
  Close();
  while (Step()) {
  }
}

absl::Status Engine::Submit(std::unique_ptr<Job> job, std::stop_token cancel) {
  const std::lock_guard lock(mutex_);
  if (job->urgency().priority >= closed_priority_) return ShuttingDown();
  const absl::StatusOr<bool> displaces = quota_.Add(job->owner(), job->urgency());
  if (!displaces.ok()) {
    ++num_refused_;
    return displaces.status();
  }
  mailbox_.Post([this, job = std::move(job), cancel = std::move(cancel),
                 displaces = *displaces]() mutable { Start(std::move(job), cancel, displaces); });
  return absl::OkStatus();
}

void Engine::Start(std::unique_ptr<Job> job, const std::stop_token& cancel, bool displaces) {
  const JobId id = ++last_job_;
  Job* const started = job.get();
  started->Start(id, *this);
  Entry& entry = jobs_[id];
  entry.job = std::move(job);
  entry.arrival = Clock::now();

  const auto abort = [started] { started->Abort(CallerCancelled()); };
  if (cancel.stop_requested()) return abort();
  entry.on_cancel.emplace(cancel, [this, id, abort] { PostTo(id, abort); });
  if (displaces) DisplaceFor(entry);
}

// Aborts the least urgent and newest of the queued jobs that the newcomer outranks. If all of those
// have left the queue since it was submitted, the newcomer itself has to go.
void Engine::DisplaceFor(const Entry& newcomer) {
  const Tenant tenant = newcomer.job->owner().tenant;
  const Urgency urgency = newcomer.job->urgency();
  const Entry* last = &newcomer;
  for (const auto& [id, entry] : jobs_) {
    const Job& job = *entry.job;
    if (!job.has_ended() && job.is_queued() &&
        JobQuota::Outranks(tenant, urgency, job.owner().tenant, job.urgency()) &&
        JobQuota::RankOf(job.urgency()) >= JobQuota::RankOf(last->job->urgency())) {
      last = &entry;
    }
  }
  Shed(*last->job, quota_.QueueFull(Clock::now() - last->arrival));
}

void Engine::ShedOverdue() {
  if (max_queue_time_ == Duration::max()) return;
  const TimePoint now = Clock::now();
  for (const auto& [id, entry] : jobs_) {
    if (now - entry.arrival <= max_queue_time_) break;
    if (entry.job->has_ended() || !entry.job->is_queued()) continue;
    Shed(*entry.job, Overloaded("the request has been queued for longer than --max-queue-time",
                                max_queue_time_));
  }
}

void Engine::Shed(Job& job, absl::Status why) {
  job.Abort(std::move(why));
  const std::lock_guard lock(mutex_);
  ++num_refused_;
}

void Engine::PostTo(JobId job, absl::AnyInvocable<void()> action) {
  mailbox_.Post([this, job, action = std::move(action)]() mutable {
    const auto entry = jobs_.find(job);
    if (entry != jobs_.end() && !entry->second.job->has_ended()) action();
  });
}

void Engine::Call(absl::FunctionRef<void(SessionKvCache&, Model&)> action) {
  std::promise<void> promise;
  const std::future<void> done = promise.get_future();
  mailbox_.Post([this, action, promise = std::move(promise)]() mutable {
    action(shelf_, model_);
    promise.set_value();
  });
  done.wait();
}

void Engine::Close(int priority) {
  const std::lock_guard lock(mutex_);
  closed_priority_ = std::min(closed_priority_, priority);
  mailbox_.Post([this, priority] {
    for (auto& [id, entry] : jobs_) {
      if (entry.job->urgency().priority >= priority) entry.job->Abort(ShuttingDown());
    }
  });
}

void Engine::ReleaseMemory() {
  mailbox_.Post([this] {
    for (KvMemoryManager* pool : pools_) pool->ReleaseAll();
  });
}

absl::Status Engine::WarmUp() { return passes_->WarmUp(cache_); }

bool Engine::Step() {
  const bool had_mail = mailbox_.Deliver();
  ShedOverdue();
  TendPools();
  ApplyEdits();
  StepPlan& plan = scheduler_.Schedule();
  for (const PageCopy& copy : plan.copies) store_.CopyPage(copy.from, copy.to);
  const bool has_admitted = !plan.admitted.empty();
  Restore(plan);
  for (Sequence* track : plan.admitted) JobOf(*track).OnAdmitted(*track);
  Report();
  if (plan.work.empty()) return had_mail || has_admitted;
  LookAhead(plan.work);
  passes_->Run(plan.work);
  Report();
  return true;
}

// A job whose saved KV turns out to be damaged ends, and its tracks leave the plan.
void Engine::Restore(StepPlan& plan) {
  if (plan.restores.empty()) return;
  for (const auto& [track, slots] : plan.restores) {
    Job& job = JobOf(*track);
    if (job.has_ended()) continue;
    absl::Status status = track->base->saved()->Restore(slots, track->kv->pages(), store_);
    if (!status.ok()) job.Abort(std::move(status));
  }
  std::erase_if(plan.admitted, [this](const Sequence* track) { return JobOf(*track).has_ended(); });
  std::erase_if(plan.work, [this](const auto& work) { return JobOf(*work.track).has_ended(); });
}

void Engine::TendPools() {
  for (KvMemoryManager* pool : pools_) pool->Tend(Clock::now(), [this] { return shelf_.Evict(); });
}

// While this step runs, the pages that the next ones are likely to take get their memory.
void Engine::LookAhead(std::span<const StepPlan::Work> work) {
  const auto num_pages = static_cast<int>(work.size() + CeilDiv(prefill_chunk_, limits_.page_size));
  for (KvMemoryManager* pool : pools_) pool->LookAhead(num_pages);
  for (const StepPlan::Work& each : work) pool_.LookAhead(*each.track->kv);
}

void Engine::FindMemory(std::span<const PageCopy> copies) {
  for (const PageCopy& copy : copies) store_.CopyPage(copy.from, copy.to);
  for (KvMemoryManager* pool : pools_) pool->ReleaseAll();
  if (Clock::now() < next_memory_warning_) return;
  next_memory_warning_ = Clock::now() + kMemoryWarningPeriod;
  warn_(Cat("the device has no memory for more than ", FormatBytes(store_.committed_bytes()),
            " of the KV pool, so requests may wait; if it is shared, set --gpu-memory"));
}

void Engine::ApplyEdits() {
  std::vector<Sequence*> awaiting;
  for (Sequence* track : scheduler_.tracks()) {
    if (track->awaits_edit()) awaiting.push_back(track);
  }
  for (Sequence* track : awaiting) {
    if (track->awaits_edit()) Edit(*track);  // unless an earlier one has preempted it
  }
}

// Applies the track's own edit, or moves its window. If pages are short, a later step tries again.
void Engine::Edit(Sequence& track) {
  const int num_slots = track.num_slots();
  const bool moves_window = track.num_missing() > 0;
  SlotRange dropped;
  if (moves_window) {
    dropped = track.window->Outside(num_slots + 1);
    dropped.end = std::min(dropped.end, num_slots);
  }
  const EditPlan plan(moves_window ? Removal(dropped, num_slots, Gaps::kMoveSinks) : *track.edit,
                      track.provenance, num_slots, limits_.page_size);
  const auto prepare = [&] { return track.kv->PrepareToRearrange(plan.page_origins()); };
  if (!scheduler_.MakeRoom(track, prepare)) return;

  track.provenance =
      plan.Apply(*track.kv, store_, model_.info().AttentionWith(track.provenance.has_long_factors));
  track.base.reset();
  if (!moves_window) return JobOf(track).OnEdited(track);
  track.num_dropped += dropped.size();
  track.horizon = track.num_dropped + static_cast<int>(track.window->capacity());
}

void Engine::Report() {
  if (const TimePoint now = Clock::now(); now >= next_shelf_count_) {
    num_shelved_pages_ = shelf_.CountEvictablePages(cache_);
    next_shelf_count_ = now + kShelfCountPeriod;
  }
  EngineStats stats{.pages = cache_.counts(),
                    .num_shelved_pages = std::min(num_shelved_pages_, cache_.counts().num_in_use),
                    .totals = totals_,
                    .seconds_per_token = passes_->seconds_per_token(),
                    .num_preemptions = scheduler_.num_preemptions()};
  for (const KvMemoryManager* pool : pools_) stats.committed_bytes += pool->committed_bytes();
  for (const Sequence* track : scheduler_.tracks()) {
    if (track->num_missing() == 1) ++stats.num_decoding;
    if (track->num_missing() <= 1) continue;
    stats.num_queued_tokens += track->num_missing();
    if (track->state == SequenceState::kRunning) stats.num_local_tokens += track->num_missing();
  }
  for (const auto& [id, entry] : jobs_) {
    if (!entry.job->has_ended()) ++(entry.job->is_queued() ? stats.num_queued : stats.num_running);
  }
  {
    const std::lock_guard lock(mutex_);
    stats_ = stats;
    UpdateQuota();
  }
  std::erase_if(jobs_, [](const auto& item) {
    item.second.job->Report();
    return item.second.job->has_ended();
  });
}

void Engine::UpdateQuota() {
  quota_.ClearQueued();
  for (const Sequence* track : scheduler_.tracks()) {
    if (track->state != SequenceState::kWaiting) continue;
    const Entry& entry = jobs_.at(track->job);
    if (!entry.job->is_queued()) continue;
    quota_.NoteQueued(track->tenant, entry.job->urgency(), entry.arrival,
                      /*is_foremost=*/track->place.in_request == 0);
  }
  for (const auto& [id, entry] : jobs_) {
    if (entry.job->has_ended()) quota_.Remove(entry.job->owner());
  }
}

void Engine::Run(const std::stop_token& stop) {
  const std::stop_callback wake(stop, [this] { mailbox_.Post([] {}); });
  while (!stop.stop_requested()) {
    step_start_ = Clock::now();
    const bool had_work = Step();
    step_start_ = TimePoint::max();
    if (!had_work && !mailbox_.WaitFor(kIdleTime)) Rest();
  }
}

void Engine::Rest() {
  TendPools();
  for (KvMemoryManager* pool : pools_) pool->ReleaseFree();
  Report();
  if (jobs_.empty()) mailbox_.WaitFor(pool_.next_expiry() - Clock::now());
}

bool Engine::is_full() const {
  const std::lock_guard lock(mutex_);
  return !quota_.HasRoom({});
}

Duration Engine::time_in_step() const {
  return std::max(Duration(), Clock::now() - step_start_.load());
}

EngineStats Engine::stats() const {
  const std::lock_guard lock(mutex_);
  EngineStats stats = stats_;
  stats.num_refused = num_refused_;
  return stats;
}

}  // namespace kvrelay
