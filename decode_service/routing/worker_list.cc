#include "decode_service/routing/worker_list.h"

#include "common/base/refusals.h"
#include "common/base/status.h"
#include "common/net/error_text.h"
#include "common/transfer/worker_load.h"
#include "decode_service/routing/prefill_fleet.h"

namespace kvrelay {
namespace {

constexpr std::chrono::milliseconds kListLifetime(250);
constexpr std::chrono::seconds kListTimeout(2);

// Empty if the worker is up.
std::string ProblemOf(const PrefillFleet::Report& report) {
  if (absl::IsDeadlineExceeded(report.status)) {
    return Cat("it did not answer within ", kListTimeout.count(), " s");
  }
  if (!report.status.ok()) return MessageOf(report.status);
  if (report.response.stopping()) return MessageOf(ShuttingDown());
  if (report.failure.ok()) return "";
  return Cat("it is set aside after a failed hand-off: ", report.failure.message());
}

}  // namespace

v1::ListWorkersResponse WorkerList::Get() {
  const std::lock_guard lock(mutex_);
  if (Clock::now() >= expiry_) {
    latest_ = Survey();
    expiry_ = Clock::now() + kListLifetime;
  }
  return latest_;
}

v1::ListWorkersResponse WorkerList::Survey() const {
  const std::vector<PrefillFleet::Report> reports = fleet_.InspectAll(kListTimeout);
  v1::ListWorkersResponse list;
  v1::WorkerState& own = *list.add_workers();
  own.set_role(v1::WORKER_ROLE_DECODE);
  own.set_up(!context_.gate.is_closing());
  if (!own.up()) own.set_problem(MessageOf(ShuttingDown()));
  own.set_numerics_id(context_.numerics_id);
  *own.mutable_load() = LoadOf(context_.engine);
  for (const PrefillFleet::Report& report : reports) {
    if (report.is_peer && report.response.boot_id() == context_.boot_id) continue;
    v1::WorkerState& worker = *list.add_workers();
    worker.set_address(report.address);
    worker.set_role(report.is_peer ? v1::WORKER_ROLE_DECODE : v1::WORKER_ROLE_PREFILL);
    worker.set_problem(ErrorText(ProblemOf(report)));
    worker.set_up(worker.problem().empty());
    worker.set_numerics_id(report.response.numerics_id());
    if (report.response.has_load()) *worker.mutable_load() = report.response.load();
  }
  return list;
}

}  // namespace kvrelay
