#include "prefill_service/prefill_role.h"

#include <atomic>

#include "common/base/log.h"
#include "common/base/random.h"
#include "common/base/units.h"
#include "common/transfer/grpc_transport.h"
#include "common/transfer/sender.h"

namespace kvrelay {
namespace {

class PrefillRole final : public Role, private RawPrefillService {
 public:
  explicit PrefillRole(const RoleContext& context)
      : engine_(context.engine),
        options_{.boot_id = RandomId(),
                 .numerics_id = context.numerics_id,
                 .stall_timeout = context.options.stall_timeout,
                 .links = context.links},
        transfers_(context.options.engine.max_jobs, /*max_waiting=*/0) {}

  std::vector<NamedService> services() override {
    return {{*this, v1::PrefillService::service_full_name()}};
  }

  std::vector<Counter> Counters(const EngineStats&) const override {
    return {
        {"handoffs", "Hand-offs begun.", num_handoffs_},
        {"handoff_failures", "Hand-offs refused, cancelled or broken.", num_failures_},
        {"kv_bytes_sent", "KV payload sent.", num_bytes_sent_},
    };
  }

 private:
  using RawPrefillService::Prefill;
  RawReactor* Prefill(grpc::CallbackServerContext* context) override {
    return AnswerOverGrpc(*context, transfers_,
                          [this](SendingTransport& transport, const std::stop_token& hung_up) {
                            return HandOff(transport, hung_up);
                          });
  }

  absl::Status HandOff(SendingTransport& transport, const std::stop_token& hung_up) {
    ++num_handoffs_;
    const SendResult result = SendKv(engine_, transport, options_, hung_up);
    num_bytes_sent_ += result.size_bytes;
    if (result.status.ok()) {
      LogDebug("request ", result.request_id, ": sent ", FormatBytes(result.size_bytes));
    } else {
      ++num_failures_;
      LogLine(absl::IsCancelled(result.status) ? LogLevel::kDebug : LogLevel::kWarning,
              Cat("request ", result.request_id, ": hand-off failed: ", result.status.message()));
    }
    return result.status;
  }

  Engine& engine_;
  const SenderOptions options_;
  std::atomic<int64_t> num_handoffs_ = 0;
  std::atomic<int64_t> num_failures_ = 0;
  std::atomic<int64_t> num_bytes_sent_ = 0;
  WorkQueue transfers_;  // last, since its tasks use all of the above
};

}  // namespace

std::unique_ptr<Role> CreatePrefillRole(const RoleContext& context) {
  return std::make_unique<PrefillRole>(context);
}

}  // namespace kvrelay
