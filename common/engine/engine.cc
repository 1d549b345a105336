// The step loop.
#include "common/engine/engine.h"

#include <algorithm>
#include <utility>

#include "common/base/log.h"
#include "common/base/status.h"
#include "common/base/units.h"
#include "common/engine/scheduler.h"
#include "common/kv/tiers/prefix_tiers.h"
#include "common/runtime/runner.h"

namespace kvrelay {
namespace {

// Free pages keep their memory for the next request until the engine has been idle this long.
constexpr std::chrono::seconds kIdleTime(1);

// Counting the pages of idle sessions takes too long to be done in every step.
constexpr std::chrono::milliseconds kIdleSessionCountPeriod(250);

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

// The tokens that this worker is sure to compute for the sequence.
int CountLocalTokens(const Sequence& sequence) {
  if (sequence.is_export()) {
    return sequence.size() - std::max(sequence.num_computed, sequence.import_end);
  }
  if (sequence.import_min || sequence.awaits_import()) return 0;
  return sequence.layers.has_first() ? sequence.num_missing() : sequence.num_runnable();
}

void LogOutcome(const Request& request, const RequestUpdate& update) {
  // The callers of transfers log those themselves.
  if (request.is<ExportTask>() || request.is<ReserveTask>()) return;
  const LogLevel level = absl::IsInternal(*update.outcome) ? LogLevel::kError : LogLevel::kDebug;
  if (!IsLogged(level)) return;
  LogRequest(level, {request.id, request.traceparent},
             Cat(update.usage.num_prompt_tokens, " tokens in, ", update.usage.num_completion_tokens,
                 " out: ", update.outcome->ToString()));
}

}  // namespace

PassLimits EngineOptions::LargestPass(const ModelInfo& model, int page_size) const {
  const int num_drafts = std::min(kMaxStepDrafts, max_drafts * budget.max_batch);
  return {.num_rows = std::max(ModelRunner::kWarmUpTokens,
                               std::max(budget.prefill_chunk, num_drafts) + budget.max_batch),
          .num_sequences = budget.max_batch + num_drafts,
          .num_pages = budget.max_batch * CeilDiv(ContextOf(model), page_size) + num_drafts};
}

Engine::Engine(Model& model, KvStore& store, const EngineOptions& options,
               std::optional<DraftModel> draft)
    : model_info_(model.info()),
      store_(store),
      options_(options),
      limits_{.vocab_size = model_info_.vocab_size,
              .max_context = options.ContextOf(model_info_),
              .page_size = store.geometry().page_size,
              .num_pages = store.num_pages(),
              .original_context = model_info_.original_context(),
              .num_layers = model_info_.num_layers,
              .shares = PoolShares::Of(store.geometry(), store.num_pages()),
              .window_size = store.geometry().window.size,
              .prefill_chunk = options.budget.prefill_chunk},
      kv_(OptionsFor(store, ModelKey(model_info_.fingerprint, options.numerics_id),
                     options.pool_knobs),
          &tasks_),
      memory_(kv_, store, options.kv_idle_time),
      runner_(std::make_unique<ModelRunner>(model, store, MakeSpeculator(options, draft))),
      scheduler_(std::make_unique<Scheduler>(
          kv_, limits_, options.budget, options.max_drafts, [this] { RecoverMemory(); },
          options.overlaps)),
      stats_{.pages = kv_.counts()},
      quota_(options.max_requests) {
  if (KvMemoryManager* draft_memory = runner_->draft_memory()) memories_.push_back(draft_memory);
  if (!options.tiers.has_any()) return;
  tiers_ = std::make_unique<PrefixTiers>(options.tiers, store.geometry(),
                                         ModelKey(model_info_.fingerprint, options.numerics_id));
}

Engine::~Engine() {
  Close();
  while (Step()) {
  }
  tiers_.reset();
  tasks_.RunAll();  // This releases the pages that the tiers had pinned.
}

absl::Status Engine::WarmUp() {
  return runner_->WarmUp(kv_, limits_.KeepingAllPages().max_tokens());
}

bool Engine::Step() {
  bool had_work = tasks_.RunAll();
  ShedOverdue();
  MaintainMemory();
  do {
    const StepPlan& plan = scheduler_->Schedule();
    had_work |= plan.has_progress;
    LookAhead(plan);
    // A pass may take long, and the plan has taken pages and may have preempted sequences.
    if (!plan.sequences.empty()) PublishStats({});
    StepOutput& output = runner_->Submit(plan, [&](int layer) {
      for (const auto& [request, num_tokens, layers] : plan.exports) {
        if (layers.Contains(layer)) clients_.at(request).layer_sink(layer, num_tokens);
      }
    });
    const StepEvents& events = scheduler_->Update(output);

    StartTransfers(events);
    PublishStats(events.updates);
    for (const RequestHandle handle : events.out_of_residuals) {
      clients_.at(handle).residuals_run.reset();
    }
    for (RequestState* state : events.updates) SendUpdate(*state);
    scheduler_->ClearEvents();
  } while (scheduler_->is_in_step());
  SendCacheEvents();
  return had_work;
}

void Engine::Run(const std::stop_token& stop) {
  const std::stop_callback wake(stop, [this] { tasks_.Post([] {}); });
  while (!stop.stop_requested()) {
    step_start_ = Clock::now();
    const bool had_work = Step();
    step_start_ = TimePoint::max();
    if (!had_work && !tasks_.WaitFor(kIdleTime)) Idle();
  }
}

// Gives back unused memory. Without requests, it then sleeps until cached pages next expire.
void Engine::Idle() {
  MaintainMemory();
  for (KvMemoryManager* memory : memories_) memory->ReleaseFree();
  PublishStats({});
  SendCacheEvents();
  if (clients_.empty()) tasks_.WaitFor(memory_.next_expiry() - Clock::now());
}

PinnedPages Engine::Pin(std::shared_ptr<PageTable> table) {
  return {std::move(table), store_, tasks_};
}

void Engine::SendUpdate(RequestState& state) {
  RequestUpdate& update = state.update;
  if (update.kept) {
    update.kept->pages.emplace(Pin(std::move(state.pages_to_pin)));
  } else if (state.pages_to_pin) {
    update.pages = std::make_shared<PinnedPages>(Pin(std::move(state.pages_to_pin)));
  }
  Client& client = clients_.at(update.handle);
  if (update.outcome) {
    if (!update.outcome->ok()) client.stop_import.request_stop();
    LogOutcome(state.request, update);
  }
  client.sink(update);
  if (update.outcome) clients_.erase(update.handle);
}

void Engine::MaintainMemory() {
  for (KvMemoryManager* memory : memories_) memory->Maintain(Clock::now());
}

// While a pass runs, the pages that the next ones are likely to take get their memory.
void Engine::LookAhead(const StepPlan& plan) {
  if (plan.sequences.empty()) return;
  const int num_pages = static_cast<int>(std::ssize(plan.sequences) +
                                         CeilDiv(options_.budget.prefill_chunk, limits_.page_size));
  for (KvMemoryManager* memory : memories_) memory->LookAhead(num_pages);
  for (const SequenceInput& sequence : plan.sequences) memory_.LookAhead(*sequence.table);
}

// The device has refused memory for a page while a step was being planned. The queued ops may read
// pages that are free by now, so they must run before those lose their memory. Sequences that have
// ended or been preempted give up their pages of the draft model first, too.
void Engine::RecoverMemory() {
  StepInput pending;
  scheduler_->TakePending(pending);
  runner_->RunPending(pending);
  for (KvMemoryManager* memory : memories_) memory->ReleaseAll();
  if (Clock::now() < next_memory_warning_) return;
  next_memory_warning_ = Clock::now() + kMemoryWarningPeriod;
  LogWarning("the device has no memory for more than ", FormatBytes(store_.committed_bytes()),
             " of the KV pool, so requests may wait; if it is shared, set --gpu-memory");
}

void Engine::ReleaseMemory() {
  tasks_.Post([this] {
    for (KvMemoryManager* memory : memories_) memory->ReleaseAll();
  });
}

// `updated` are the requests whose callers are about to get an update.
void Engine::PublishStats(std::span<RequestState* const> updated) {
  if (const TimePoint now = Clock::now(); now >= next_idle_session_count_) {
    num_idle_session_pages_ = kv_.CountReclaimablePages();
    next_idle_session_count_ = now + kIdleSessionCountPeriod;
  }
  EngineStats stats{
      .pages = kv_.counts(),
      .num_idle_session_pages = std::min(num_idle_session_pages_, kv_.counts().num_in_use),
      .totals = scheduler_->totals(),
      .seconds_per_token = runner_->seconds_per_token(),
      .paced_seconds_per_token =
          std::max(runner_->seconds_per_token(), scheduler_->pacer().seconds_per_token()),
      .num_preemptions = scheduler_->num_preemptions()};
  for (const KvMemoryManager* memory : memories_)
    stats.committed_bytes += memory->committed_bytes();
  for (const Sequence* sequence : scheduler_->sequences()) {
    const int num_missing = sequence->num_missing();
    if (num_missing == 1) ++stats.num_decoding;
    if (num_missing <= 1) continue;
    stats.num_queued_tokens += num_missing;
    stats.num_local_tokens +=
        CountLocalTokens(*sequence) * sequence->layers.ShareOf(limits_.num_layers);
  }
  for (const auto& [handle, state] : scheduler_->requests()) {
    if (!state.has_ended()) ++(state.is_queued ? stats.num_queued : stats.num_running);
  }
  const std::lock_guard lock(mutex_);
  stats_ = stats;
  num_coming_back_ -= std::exchange(num_taken_back_, 0);
  UpdateQuota(updated);
}

EngineStats Engine::stats() const {
  const std::lock_guard lock(mutex_);
  EngineStats stats = stats_;
  stats.num_refused = num_refused_;
  stats.num_local_tokens += static_cast<double>(num_coming_back_);
  if (tiers_) stats.tiers = tiers_->stats();
  return stats;
}

Duration Engine::time_in_step() const {
  return std::max(Duration(), Clock::now() - step_start_.load());
}

}  // namespace kvrelay
