#include "prefill_service/prefill_role.h"

#include <atomic>
#include <mutex>

#include "common/base/log.h"
#include "common/base/random.h"
#include "common/base/units.h"
#include "common/server/server_call.h"
#include "common/transfer/grpc_transport.h"
#include "common/transfer/sender.h"

namespace kvrelay {
namespace {

class PrefillRole final : public Role, private RawPrefillService {
 public:
  explicit PrefillRole(const RoleContext& context)
      : engine_(context.engine),
        gate_(context.gate),
        options_{.boot_id = RandomId(),
                 .numerics_id = context.numerics_id,
                 .stall_timeout = context.options.stall_timeout,
                 .communicators = context.communicators},
        // There is a thread for every hand-off that the engine could accept, because only the
        // engine knows which one to refuse.
        transfers_(4 * context.options.engine.max_requests, /*max_waiting=*/0) {}

  std::vector<NamedService> services() override {
    return {{*this, v1::PrefillService::service_full_name()}};
  }

  int64_t CountRefusedCalls() const override { return transfers_.num_refused(); }

  void AddMetrics(const EngineStats&, MetricsPage& page) const override {
    page.Counter("handoffs", "Hand-offs begun.", num_handoffs_);
    page.Counter("handoff_failures", "Hand-offs refused, cancelled or broken.", num_failures_);
    page.Counter("kv_bytes_sent", "KV payload sent.", num_bytes_sent_);
    const std::lock_guard lock(mutex_);
    page.Distribution("handoff_seconds", "From a hand-off's start to its end.", durations_);
  }

 private:
  using RawPrefillService::Prefill;
  RawReactor* Prefill(grpc::CallbackServerContext* context) override {
    return IfAdmitted(gate_, CallGate::kWorker, *context, [&](Caller caller) {
      return AnswerOverGrpc(*context, transfers_,
                            [this, caller = std::move(caller)](SendingTransport& transport,
                                                               const std::stop_token& hung_up) {
                              return HandOff(transport, hung_up, caller.traceparent);
                            });
    });
  }

  absl::Status HandOff(SendingTransport& transport, const std::stop_token& hung_up,
                       const std::string& traceparent) {
    ++num_handoffs_;
    const TimePoint start = Clock::now();
    const SendResult result = SendKv(engine_, transport, options_, hung_up);
    num_bytes_sent_ += result.size_bytes;
    const RequestLabel label{result.request_id, traceparent};
    if (result.status.ok()) {
      LogRequest(LogLevel::kDebug, label, Cat("sent ", FormatBytes(result.size_bytes)));
    } else {
      ++num_failures_;
      LogRequest(absl::IsCancelled(result.status) ? LogLevel::kDebug : LogLevel::kWarning, label,
                 Cat("hand-off failed: ", result.status.message()));
    }
    const std::lock_guard lock(mutex_);
    durations_.Add(Clock::now() - start);
    return result.status;
  }

  Engine& engine_;
  const CallGate& gate_;
  const SenderOptions options_;
  std::atomic<int64_t> num_handoffs_ = 0;
  std::atomic<int64_t> num_failures_ = 0;
  std::atomic<int64_t> num_bytes_sent_ = 0;
  mutable std::mutex mutex_;
  Histogram durations_;
  WorkQueue transfers_;  // last, since its tasks use all of the above
};

}  // namespace

std::unique_ptr<Role> CreatePrefillRole(const RoleContext& context) {
  return std::make_unique<PrefillRole>(context);
}

}  // namespace kvrelay
