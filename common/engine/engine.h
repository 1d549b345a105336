#pragma once

#include <absl/status/status.h>

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>

#include "common/base/task_queue.h"
#include "common/engine/job.h"
#include "common/engine/job_quota.h"
#include "common/kv/kv_memory_manager.h"
#include "common/model/model.h"

namespace kvrelay {

class PassRunner;
class Speculator;

struct EngineOptions {
  int max_context = 0;  // 0 means the model's
  int max_jobs = 1024;  // requests of one tenant, queued or running; see JobQuota
  // A job that has been queued for longer is refused.
  Duration max_queue_time = Duration::max();
  StepBudget budget;
  PoolKnobs pool_knobs;
  // Cached pages that are unused for this long give their memory back.
  Duration kv_idle_time = std::chrono::minutes(10);
  int max_drafts = 0;  // tokens of one sequence in a step; with 0 it does not speculate
  // Hears of trouble that no request does, on the engine thread.
  void (*warn)(const std::string& message) = [](const std::string&) {};
  // For tests: verifies every draft, whether or not that pays.
  bool ignores_draft_costs = false;

  int ContextOf(const ModelInfo& model) const {
    return max_context > 0 ? max_context : model.max_context;
  }

  // The largest pass that an engine with these options asks of `model`.
  PassLimits LargestPass(const ModelInfo& model, int page_size) const;
};

// A small model to draft with, and a paged store for its KV.
struct DraftModel {
  Model& model;
  KvStore& store;
};

struct EngineStats {
  PageCounts pages;
  int64_t committed_bytes = 0;  // of the stores
  // Those in use that only idle sessions hold, and would give up. Up to a second old.
  int num_shelved_pages = 0;
  EngineTotals totals;
  int num_running = 0;  // jobs
  int num_queued = 0;
  int num_decoding = 0;           // choices
  int64_t num_queued_tokens = 0;  // of prompts, whose KV is still to come
  int64_t num_local_tokens = 0;   // those of them that are to be computed here
  double seconds_per_token = 0;   // in the recent steps of many tokens
  int64_t num_preemptions = 0;
  int64_t num_refused = 0;  // for want of room in the queue
};

// The step loop, for both roles. One thread at a time calls WarmUp, Step and Run, and owns all
// mutable state; the other methods are thread-safe. The models and stores must outlive it.
class Engine final : private JobHost {
 public:
  // Without `draft`, drafts come from look-up alone.
  Engine(Model& model, KvStore& store, const EngineOptions& options,
         std::optional<DraftModel> draft = std::nullopt);
  // Aborts the jobs that are left. Every PinnedPages and KvHandle outside them must have ended.
  ~Engine();

  // Queues a job, which `cancel` may abort at any time. Fails, and the job never reports, if its
  // owner has no room in the queue, the queue is too slow for it, or the engine is closed. A job
  // without room gets in if it outranks a queued one, which is then aborted.
  absl::Status Submit(std::unique_ptr<Job> job, std::stop_token cancel = {});

  // Runs `action` on the engine thread between two steps, and waits for it. Another thread must be
  // in Run().
  void Call(absl::FunctionRef<void(SessionKvCache&, Model&)> action);

  // Aborts every job of this priority or a later one with UNAVAILABLE, and refuses new ones.
  void Close(int priority = kMovePriority);

  // Empties the prefix cache, and gives back the memory of all pages that nobody holds.
  void ReleaseMemory();

  // Runs a prompt and a decode step, so that the first request pays for no page fault or lazy
  // set-up. Fails if the model computes nonsense.
  absl::Status WarmUp();

  // Takes in mail and runs at most one forward pass. Returns false if there was nothing to do.
  bool Step();

  // Steps, sleeping when idle, until `stop` fires.
  void Run(const std::stop_token& stop);

  // As of the last step.
  EngineStats stats() const;
  // Whether a request without a key would be refused. A key is refused only for its own load.
  bool is_full() const;
  // How long Run() has been in its present step.
  Duration time_in_step() const;
  const EngineLimits& limits() const override { return limits_; }
  const ModelInfo& model_info() const { return model_.info(); }
  const KvGeometry& geometry() const { return store_.geometry(); }

 private:
  struct Entry {
    std::unique_ptr<Job> job;
    TimePoint arrival;
    std::optional<std::stop_callback<std::function<void()>>> on_cancel;
  };

  Scheduler& scheduler() override { return scheduler_; }
  EngineTotals& totals() override { return totals_; }
  SessionKvCache& shelf() override { return shelf_; }
  PinnedPages Lend(std::shared_ptr<PageTable> pages) override {
    return {std::move(pages), store_, mailbox_};
  }
  void PostTo(JobId job, absl::AnyInvocable<void()> action) override;

  Job& JobOf(const Sequence& track) { return *jobs_.at(track.job).job; }
  void Start(std::unique_ptr<Job> job, const std::stop_token& cancel, bool displaces);
  void DisplaceFor(const Entry& newcomer);
  void ShedOverdue();
  void Shed(Job& job, absl::Status why);
  void Restore(StepPlan& plan);
  void ApplyEdits();
  void Edit(Sequence& track);
  void FindMemory(std::span<const PageCopy> copies);
  void TendPools();
  void LookAhead(std::span<const StepPlan::Work> work);
  void Rest();
  void Report();
  void UpdateQuota();  // needs the lock

  Model& model_;
  KvStore& store_;
  const EngineLimits limits_;
  const Duration max_queue_time_;
  const int prefill_chunk_;
  void (*const warn_)(const std::string& message);

  KvMemoryManager pool_;
  KvCache& cache_ = pool_.cache();
  const std::unique_ptr<Speculator> speculator_;    // may be null
  std::vector<KvMemoryManager*> pools_ = {&pool_};  // with that of a draft model
  TaskQueue mailbox_;
  SessionKvCache shelf_;
  Scheduler scheduler_;
  const std::unique_ptr<PassRunner> passes_;
  EngineTotals totals_;
  TimePoint next_memory_warning_;
  int num_shelved_pages_ = 0;
  TimePoint next_shelf_count_;
  JobId last_job_ = 0;
  std::map<JobId, Entry> jobs_;
  std::atomic<TimePoint> step_start_ = TimePoint::max();  // max() between steps

  mutable std::mutex mutex_;  // guards what follows
  EngineStats stats_;
  JobQuota quota_;  // counts the jobs in the mail too
  int64_t num_refused_ = 0;
  int closed_priority_ = kMaxPriority + 1;
};

}  // namespace kvrelay
