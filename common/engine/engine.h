#pragma once

#include <absl/functional/any_invocable.h>
#include <absl/functional/function_ref.h>
#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include <atomic>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <vector>

#include "common/base/task_queue.h"
#include "common/engine/limits.h"
#include "common/engine/request.h"
#include "common/engine/request_quota.h"
#include "common/engine/totals.h"
#include "common/engine/update.h"
#include "common/kv/kv_manager.h"
#include "common/kv/kv_memory_manager.h"
#include "common/kv/tiers/tier_options.h"
#include "common/model/model.h"

namespace kvrelay {

class ModelRunner;
class PrefixTiers;
class Scheduler;
struct RequestState;
struct StepEvents;
struct StepPlan;

struct EngineOptions {
  int max_context = 0;      // 0 means the model's own.
  int max_requests = 1024;  // The calls of one tenant, queued or running. See RequestQuota.
  // A request that has been queued for longer is refused.
  Duration max_queue_time = Duration::max();
  StepBudget budget;
  PoolKnobs pool_knobs;
  TierOptions tiers;
  // Cached pages that are unused for this long give their memory back.
  Duration kv_idle_time = std::chrono::minutes(10);
  int max_drafts = 0;  // For one sequence in one step. With 0, the engine does not speculate.
  // For tests: verifies every draft, whether or not that saves time.
  bool ignores_draft_costs = false;
  // Whether a decode step's pass is started before the step before it has ended. The model must
  // have no layers on the host beside those on a device.
  bool overlaps = false;
  // Names the arithmetic of this worker. It is part of the key of every cached prefix.
  std::string numerics_id;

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
  int64_t committed_bytes = 0;  // The memory behind the pages, with those of a draft model.
  // Pages held only by idle sessions, which can be reclaimed. Up to a second out of date.
  int num_idle_session_pages = 0;
  EngineTotals totals;
  int num_running = 0;            // Requests that have been admitted.
  int num_queued = 0;             // Requests that have not.
  int num_decoding = 0;           // Sequences that lack the KV of a single token.
  int64_t num_queued_tokens = 0;  // Prompt tokens whose KV is still to come.
  // Those of them that this worker is to compute. One for half of the layers counts as half.
  double num_local_tokens = 0;
  // The time of a prompt's token: alone, and beside running streams that are being protected.
  double seconds_per_token = 0;
  double paced_seconds_per_token = 0;
  TierStats tiers;
  int64_t num_preemptions = 0;
  int64_t num_refused = 0;  // Requests that found the queue too full or too slow.
};

// Runs on the engine thread in the middle of a pass, when `layer` of an export holds the KV of its
// first `num_tokens` tokens. It must not block.
using LayerSink = absl::AnyInvocable<void(int layer, int num_tokens)>;

// Runs on the engine thread with the changes of one step. It must not block.
using CacheEventSink = absl::AnyInvocable<void(std::vector<CacheEvent>)>;

// The step loop of both roles. It joins a Scheduler, which decides, to a ModelRunner, which
// computes, and carries requests and updates between them and other threads.
//
// One thread at a time, the engine thread, calls WarmUp(), Step() and Run(). All other methods are
// thread-safe. The models and stores must outlive the engine.
class Engine final {
 public:
  // Without `draft`, drafts come from prompt look-up alone.
  Engine(Model& model, KvStore& store, const EngineOptions& options,
         std::optional<DraftModel> draft = std::nullopt);
  // Aborts the remaining requests. Callers must have dropped every PinnedPages and KvHandle.
  ~Engine();

  // --- Requests ---

  // Queues a request, which `cancel` may abort at any time. The request must be valid, and must not
  // ask for more tokens than RoomForOutput(); see validate.h.
  //
  // Fails, and never calls a sink, if the tenant has no room in the queue, the queue is too slow
  // for the deadline, or the engine is closed. A request without room gets in if it outranks a
  // queued one, which is then aborted. It also fails if the request's grammar forbids its resumed
  // tokens, which are replayed on the calling thread.
  absl::StatusOr<RequestHandle> Submit(Request request, UpdateSink sink,
                                       std::stop_token cancel = {}, LayerSink layer_sink = nullptr);

  // The two answers that GenerateTask::needs_confirmation asks for. `num_tokens` counts the
  // choice's output, resumed tokens included. Confirm() says that the choice does not stop within
  // those tokens, as far as the caller's own rules go. StopAt() says that it ends with the last of
  // them. Any later tokens are then taken back, from the snapshot, the usage and the totals too.
  void Confirm(RequestHandle handle, int choice, int num_tokens);
  void StopAt(RequestHandle handle, int choice, int num_tokens);

  // Ends each choice after its next token, without a finish reason and without an error.
  void FinishEarly(RequestHandle handle);
  // Answers RequestUpdate::needs_history.
  void ResumeExport(RequestHandle handle);
  // Gives an export that starts after the first layer its next tokens. See ExportTask::layers.
  void AddResiduals(RequestHandle handle, Residuals residuals);

  // Aborts the requests of this priority or a less urgent one with UNAVAILABLE, and refuses new
  // ones.
  void Close(int priority = kMovePriority);

  // --- Blocking operations (engine_operations.cc). Another thread must be in Run(). ---

  // Validates and submits a request to score, fill or edit. Returns its last update, or its error.
  absl::StatusOr<RequestUpdate> Execute(Request request, std::stop_token cancel = {});

  // Waits its turn among the requests for `num_pages` unwritten pages, which must fit the pool.
  // `first_kept_slot` is as in ReserveTask.
  absl::StatusOr<PinnedPages> ReservePages(int num_pages, std::stop_token cancel,
                                           Urgency urgency = {}, Tenant tenant = kNoTenant,
                                           int first_kept_slot = 0);
  // Gives `snapshot`, as its KV, the pages at these indices of `pages`.
  KeptSequence KeepKv(Snapshot snapshot, const PinnedPages& pages, std::span<const int> indices);
  // Returns the first `num_slots` of `kv`, whose provenance is then `provenance`. Copies no KV.
  KvHandle ForkKv(const SessionKv& kv, int num_slots, const Provenance& provenance);
  // Gives `kv` a copy to fall back on, so that evicting it need not make one.
  void AttachSwapped(SessionKv& kv, std::shared_ptr<const SwappedKv> swapped);
  // Makes `kv` give up its pages before other idle sessions do. This one call does not wait.
  void DemoteKv(const KvHandle& kv);
  // Says where the KV of each handle is now. A handle may be null.
  std::vector<KvLocation> LocateKv(std::span<const KvHandle> handles);

  // Returns the model's input embeddings, [tokens.size(), hidden_size].
  std::vector<float> Embed(std::span<const Token> tokens);

  // Returns once the engine has taken in this thread's earlier calls, and has released the handles
  // and pinned pages that this thread has dropped.
  void AwaitStep();

  // --- The engine thread ---

  // Runs a prompt and a decode step, so that the first request pays for no page fault or lazy
  // set-up. Fails if the model's logits are not finite.
  absl::Status WarmUp();

  // Takes in what other threads have sent, and runs at most one forward pass. Returns false if
  // there was nothing to do.
  bool Step();

  // Steps, sleeping when idle, until `stop` fires.
  void Run(const std::stop_token& stop);

  // --- Memory and statistics ---

  // Empties the prefix cache, and gives back the memory of all pages that nobody holds.
  void ReleaseMemory();

  // About how many leading tokens a request would find cached, in any tier. It may look at the
  // disk, but never waits for the engine thread.
  int EstimateCachedTokens(std::span<const Token> tokens, CacheScope scope) const;
  // Sends `sink` all that the pool's prefix cache has, and then every change. It replaces any
  // earlier sink.
  void WatchCache(CacheEventSink sink);

  // The figures as of the last step. They already show whatever a sink has been told.
  EngineStats stats() const;
  // Whether a request without a key would be refused. A key is refused only for its own load.
  bool is_full() const;
  // How long Run() has been in its present step.
  Duration time_in_step() const;
  const EngineLimits& limits() const { return limits_; }
  const ModelInfo& model_info() const { return model_info_; }
  const KvGeometry& geometry() const { return store_.geometry(); }

 private:
  // The callbacks and stop signals of one request, which the scheduler does not see.
  struct Client {
    UpdateSink sink;
    LayerSink layer_sink;
    std::optional<std::stop_callback<std::function<void()>>> on_cancel;
    std::stop_source stop_import{std::nostopstate};
    // Dropping this wakes the import that is in KvImport::await_residuals.
    std::optional<std::promise<void>> residuals_run;
  };

  // A call of Confirm() or StopAt().
  struct Answer {
    RequestHandle handle;
    int choice;
    int num_tokens;
    bool stops;
  };

  // engine.cc
  void LookAhead(const StepPlan& plan);
  void SendUpdate(RequestState& state);
  void PublishStats(std::span<RequestState* const> updated);
  void MaintainMemory();
  void RecoverMemory();
  void Idle();
  PinnedPages Pin(std::shared_ptr<PageTable> table);

  // engine_transfers.cc
  std::optional<int> CountStoredTokens(const Request& request) const;
  void StartTransfers(const StepEvents& events);
  void StartLoad(const RequestState& state);
  void StartImport(const RequestState& state);
  void AwaitResiduals(RequestHandle handle);
  void SendCacheEvents();

  // engine_intake.cc
  void DisplaceFor(const RequestState& newcomer);
  void ShedOverdue();
  void Shed(RequestHandle handle, absl::Status why);
  void UpdateQuota(std::span<RequestState* const> updated);  // The caller holds `mutex_`.
  void PostAnswer(const Answer& answer);
  void TakeAnswers();

  // engine_operations.cc
  void RunBetweenSteps(absl::FunctionRef<void()> operation);
  absl::StatusOr<RequestUpdate> SubmitAndWait(Request request, std::stop_token cancel);

  const ModelInfo& model_info_;
  KvStore& store_;
  const EngineOptions options_;
  const EngineLimits limits_;
  TaskQueue tasks_;
  std::atomic<TimePoint> step_start_ = TimePoint::max();  // max() while no step is running.

  std::unique_ptr<PrefixTiers> tiers_;  // Null if the prefix cache has only the pool.

  // These belong to the engine thread.
  KvManager kv_;
  KvMemoryManager memory_;
  const std::unique_ptr<ModelRunner> runner_;
  const std::unique_ptr<Scheduler> scheduler_;
  std::vector<KvMemoryManager*> memories_ = {&memory_};  // A draft model adds its own.
  std::map<RequestHandle, Client> clients_;
  TimePoint next_memory_warning_;
  int num_idle_session_pages_ = 0;
  TimePoint next_idle_session_count_;
  CacheEventSink cache_event_sink_;
  int64_t num_taken_back_ = 0;  // The part of `num_coming_back_` that the scheduler now has.

  mutable std::mutex mutex_;  // Guards the members that follow.
  EngineStats stats_;
  RequestQuota quota_;  // It also counts the requests that are still in `tasks_`.
  RequestHandle last_handle_ = 0;
  std::vector<Answer> answers_;
  int64_t num_refused_ = 0;
  // Tokens that sources have left to this worker, and that `stats_` does not show yet. Without
  // them, every prompt of a burst would find the worker idle.
  int64_t num_coming_back_ = 0;
  int closed_priority_ = kMaxPriority + 1;
};

}  // namespace kvrelay
