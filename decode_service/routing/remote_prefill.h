#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "common/base/work_queue.h"
#include "common/engine/kv_source.h"
#include "common/worker/worker.h"
#include "decode_service/routing/plan/prompt_plan.h"
#include "decode_service/routing/prefill_fleet.h"

namespace kvrelay {

struct RemotePrefillOptions {
  std::vector<Address> workers;
  int min_tokens = 8;  // A prompt with fewer uncached tokens is computed here.
  Duration queue_timeout = std::chrono::seconds(120);
  std::optional<DType> wire_dtype;  // See ReceiverOptions.
  bool uploads_history = true;
  // Every hand-off's transport passes through this, if it is set. Tests inject faults with it.
  TransportWrapper wrap;
  // Tests replace these two, as their prompts are too quick to be worth sharing.
  double min_survey_seconds = kMinGainSeconds;
  std::function<decltype(PlanPrompt)> plan = PlanPrompt;
};

// Returns the flag --wire-dtype, which keeps a reference to `target`. "auto" sets it to nullopt.
Flag WireDTypeFlag(std::optional<DType>& target);

// Decides where each prompt is computed, and fetches its KV. It surveys the fleet, and follows the
// quickest plan. If that breaks, it asks a prefill worker for the rest, and then another. The
// engine computes whatever is still missing after that.
class RemotePrefill final : public KvSource {
 public:
  RemotePrefill(const RemotePrefillOptions& options, std::vector<Address> peers,
                const RoleContext& context);
  // Waits for the transfers in flight.
  ~RemotePrefill() override;

  int min_tokens() const override { return options_.min_tokens; }
  bool takes_history() const override { return options_.uploads_history; }
  void Fetch(KvImport import, Done done) override;

  PrefillFleet& fleet() { return fleet_; }
  void AddMetrics(MetricsPage& page) const;

 private:
  using Member = PrefillFleet::Member;

  // A plan with its workers, whose time it has booked.
  struct Route {
    PromptPlan plan;
    std::vector<Member> members;
    // One for each stage, and then one for this worker.
    std::vector<std::unique_ptr<Booking>> bookings;
  };

  WorkerOffer OwnOffer() const;
  // Both return nullopt if they want a prefill worker and none is worth asking.
  std::optional<Route> PlanRoute(const KvImport& import);
  std::optional<Route> PlainRoute(const KvImport& import, std::span<const Member> tried);
  Route Book(const KvImport& import, PromptPlan plan, std::vector<Member> members,
             std::span<const WorkerOffer> offers);

  void Transfer(KvImport& import, Done& done);
  // Moves the import's first position past the KV that arrives, and adds that to `total`. Workers
  // that fail are added to `tried`.
  void Follow(const Route& route, KvImport& import, ImportResult& total,
              std::vector<Member>& tried);
  absl::Status NoWorkerToAsk() const;

  const RemotePrefillOptions options_;
  const Engine& engine_;
  const int max_streams_;
  PrefillFleet fleet_;
  // Held from reading the bookings to making new ones, so that each prompt sees those before it.
  std::mutex planning_;
  const std::shared_ptr<BookedWork> booked_here_ = std::make_shared<BookedWork>();
  std::atomic<int64_t> num_handoffs_ = 0;
  std::atomic<int64_t> num_retries_ = 0;
  std::atomic<int64_t> num_kept_here_ = 0;
  std::atomic<int64_t> num_shared_ = 0;
  std::atomic<int64_t> num_pulls_ = 0;
  WorkQueue transfers_;  // Last, since its tasks use all of the above.
};

}  // namespace kvrelay
