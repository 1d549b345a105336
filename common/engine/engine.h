#pragma once

#include <absl/status/status.h>

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>

#include "common/engine/job.h"
#include "common/engine/mailbox.h"
#include "common/model/model.h"

namespace kvrelay {

struct EngineOptions {
  int max_context = 0;  // 0 means the model's
  int max_jobs = 1024;  // queued or running
  StepBudget budget;
  PoolKnobs pool_knobs;

  // The largest pass that an engine with these options asks of `model`.
  PassLimits LargestPass(const ModelInfo& model, int page_size) const;
};

struct EngineStats {
  PageCounts pages;
  EngineTotals totals;
  int num_running = 0;  // jobs
  int num_queued = 0;
  int64_t num_queued_tokens = 0;  // of prompts, whose KV is still to come
  int64_t num_preemptions = 0;
  int64_t num_refused = 0;  // for want of room in the queue
};

// The step loop, for both roles. One thread at a time calls WarmUp, Step and Run, and owns all
// mutable state; the other methods are thread-safe. `model` and `store` must outlive it.
class Engine final : private JobHost {
 public:
  Engine(Model& model, KvStore& store, const EngineOptions& options);
  // Aborts the jobs that are left. Every PageLoan and KvHandle outside them must have ended.
  ~Engine();

  // Queues a job, which `cancel` may abort at any time. Fails, and the job never reports, if the
  // queue is full or the engine is closed.
  absl::Status Submit(std::unique_ptr<Job> job, std::stop_token cancel = {});

  // Runs `action` on the engine thread between two steps, and waits for it. Another thread must be
  // in Run().
  void Call(absl::FunctionRef<void(Shelf&, Model&)> action);

  // Aborts every job with UNAVAILABLE, and refuses new ones.
  void Close();

  // Runs a prompt and a decode step, so that the first request pays for no page fault or lazy
  // set-up. Fails if the model computes nonsense.
  absl::Status WarmUp();

  // Takes in mail and runs at most one forward pass. Returns false if there was nothing to do.
  bool Step();

  // Steps, sleeping when idle, until `stop` fires.
  void Run(const std::stop_token& stop);

  // As of the last step.
  EngineStats stats() const;
  const EngineLimits& limits() const override { return limits_; }
  const ModelInfo& model_info() const { return model_.info(); }
  const KvGeometry& geometry() const { return store_.geometry(); }

 private:
  struct Entry {
    std::unique_ptr<Job> job;
    std::optional<std::stop_callback<std::function<void()>>> on_cancel;
  };

  Scheduler& scheduler() override { return scheduler_; }
  EngineTotals& totals() override { return totals_; }
  Shelf& shelf() override { return shelf_; }
  PageLoan Lend(std::shared_ptr<Sequence> pages) override {
    return {std::move(pages), store_, mailbox_};
  }
  void PostTo(JobId job, absl::AnyInvocable<void()> action) override;

  Job& JobOf(const Track& track) { return *jobs_.at(track.job).job; }
  void Start(std::unique_ptr<Job> job, const std::stop_token& cancel);
  void ApplyEdits();
  void Edit(Track& track);
  void AddToBatch(const Track& track, int num_tokens);
  void Compute(std::span<const StepPlan::Work> work);
  void Conclude(const StepPlan::Work& work, size_t first_draw, size_t end_draw);
  absl::Status CheckDrawn(size_t index) const;
  void Report();

  Model& model_;
  KvStore& store_;
  const EngineLimits limits_;
  const int max_jobs_;

  KvCache cache_;
  Mailbox mailbox_;
  Shelf shelf_;
  Scheduler scheduler_;
  const std::unique_ptr<Sampler> sampler_;
  Batch batch_;
  std::vector<Draw> draws_;
  std::vector<Drawn> drawn_;
  EngineTotals totals_;
  JobId last_job_ = 0;
  std::map<JobId, Entry> jobs_;

  mutable std::mutex mutex_;  // guards what follows
  EngineStats stats_;
  int num_jobs_ = 0;  // those in the mail too
  int64_t num_refused_ = 0;
  bool is_closed_ = false;
};

}  // namespace kvrelay
