#include "common/transfer/prefill_server.h"

#include <cmath>
#include <mutex>

#include "common/base/log.h"
#include "common/base/units.h"
#include "common/net/convert.h"
#include "common/server/server_call.h"
#include "common/transfer/grpc_transport.h"
#include "common/transfer/protocol.h"
#include "common/transfer/worker_load.h"

namespace kvrelay {
namespace {

class GrpcPrefillServer final : public PrefillServer, private RawPrefillService {
 public:
  GrpcPrefillServer(Engine& engine, const CallGate& gate, SenderOptions options, int max_requests)
      : engine_(engine),
        gate_(gate),
        options_(std::move(options)),
        inspections_(/*max_threads=*/4, max_requests),
        // There is a thread for every hand-off that the engine could accept, because only the
        // engine knows which one to refuse.
        transfers_(4 * max_requests, /*max_waiting=*/0) {}

  NamedService service() override { return {*this, v1::PrefillService::service_full_name()}; }

  Totals totals() const override {
    const std::lock_guard lock(mutex_);
    Totals totals = totals_;
    totals.num_refused = transfers_.num_refused();
    return totals;
  }

 private:
  using RawPrefillService::Inspect;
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

  grpc::ServerUnaryReactor* Inspect(grpc::CallbackServerContext* context,
                                    const v1::InspectRequest* request,
                                    v1::InspectResponse* response) override {
    return ReplyAfter(
        gate_, CallGate::kWorker, *context, inspections_,
        [=, this](const Caller&, const std::stop_token&) { return Describe(*request, *response); });
  }

  absl::Status HandOff(SendingTransport& transport, const std::stop_token& hung_up,
                       const std::string& traceparent) {
    std::unique_lock lock(mutex_);
    ++totals_.num_handoffs;
    lock.unlock();
    const TimePoint start = Clock::now();
    const SendResult result = SendKv(engine_, transport, options_, hung_up);
    const RequestLabel label{result.request_id, traceparent};
    if (result.status.ok()) {
      LogRequest(LogLevel::kDebug, label, Cat("sent ", FormatBytes(result.size_bytes)));
    } else {
      LogRequest(absl::IsCancelled(result.status) ? LogLevel::kDebug : LogLevel::kWarning, label,
                 Cat("hand-off failed: ", result.status.message()));
    }
    lock.lock();
    totals_.num_bytes_sent += result.size_bytes;
    totals_.num_failures += !result.status.ok();
    totals_.durations.Add(Clock::now() - start);
    return result.status;
  }

  absl::Status Describe(const v1::InspectRequest& request, v1::InspectResponse& response) const {
    const ModelInfo& model = engine_.model_info();
    const Fingerprint theirs = FromProto(request.fingerprint());
    const int end = request.tokens_size();
    const std::optional<std::vector<bool>> factors = FactorsOfKv(model, theirs, {&end, 1});
    if (!factors) return CheckFingerprints(FingerprintOfKv(model, {false}), theirs);

    response.set_boot_id(options_.boot_id);
    response.set_numerics_id(options_.numerics_id);
    response.set_cached_tokens(engine_.EstimateCachedTokens(AsSpan(request.tokens()),
                                                            {request.tenant(), factors->front()}));
    const EngineStats stats = engine_.stats();
    response.set_queued_tokens(std::llround(stats.num_local_tokens));
    response.set_seconds_per_token(stats.seconds_per_token);
    response.set_idle(stats.num_running + stats.num_queued == 0);
    response.set_max_tokens(engine_.limits().max_tokens());
    *response.mutable_load() = LoadOf(engine_);
    response.set_stopping(gate_.is_closing());
    return absl::OkStatus();
  }

  Engine& engine_;
  const CallGate& gate_;
  const SenderOptions options_;
  mutable std::mutex mutex_;  // Guards `totals_`.
  Totals totals_;
  // Last, since their tasks use all of the above.
  WorkQueue inspections_;
  WorkQueue transfers_;
};

}  // namespace

std::unique_ptr<PrefillServer> PrefillServer::Create(Engine& engine, const CallGate& gate,
                                                     const SenderOptions& options,
                                                     int max_requests) {
  KeepFreedReadBuffers();
  return std::make_unique<GrpcPrefillServer>(engine, gate, options, max_requests);
}

}  // namespace kvrelay
