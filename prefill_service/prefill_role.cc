#include "prefill_service/prefill_role.h"

#include "common/transfer/prefill_server.h"

namespace kvrelay {
namespace {

class PrefillRole final : public Role {
 public:
  explicit PrefillRole(const RoleContext& context) : server_(context.CreatePrefillServer()) {}

  std::vector<NamedService> services() override { return {server_->service()}; }

  int64_t CountRefusedCalls() const override { return server_->totals().num_refused; }

  void AddMetrics(const EngineStats&, MetricsPage& page) const override {
    const PrefillServer::Totals totals = server_->totals();
    page.Counter("handoffs", "Hand-offs begun.", totals.num_handoffs);
    page.Counter("handoff_failures", "Hand-offs refused, cancelled or broken.",
                 totals.num_failures);
    page.Counter("kv_bytes_sent", "KV payload sent.", totals.num_bytes_sent);
    page.Distribution("handoff_seconds", "From a hand-off's start to its end.", totals.durations);
  }

 private:
  const std::unique_ptr<PrefillServer> server_;
};

}  // namespace

std::unique_ptr<Role> CreatePrefillRole(const RoleContext& context) {
  return std::make_unique<PrefillRole>(context);
}

}  // namespace kvrelay
