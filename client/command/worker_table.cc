#include "client/command/worker_table.h"

#include <absl/strings/str_format.h>

#include <algorithm>

#include "common/base/status.h"

namespace kvrelay::command {

absl::StatusOr<v1::ListWorkersResponse> WorkersOf(const Client& client) {
  absl::StatusOr<v1::ListWorkersResponse> list = client.ListWorkers();
  if (!list.ok()) return list;
  for (v1::WorkerState& worker : *list->mutable_workers()) {
    if (worker.address().empty()) worker.set_address(client.target());
  }
  return list;
}

std::string DescribeWorker(const v1::WorkerState& worker, const v1::WorkerState& first) {
  std::string line = worker.role() == v1::WORKER_ROLE_PREFILL ? "prefill: " : "decode: ";
  if (!worker.up()) return line + worker.problem();
  if (!worker.has_load()) return line + "its release does not report its load";
  const v1::WorkerLoad& load = worker.load();
  line += Cat(load.running_requests(), " running, ", load.waiting_requests(), " waiting; ",
              load.in_use_pages(), " of ",
              load.in_use_pages() + load.cached_pages() + load.free_pages(), " pages in use");
  if (worker.numerics_id() != first.numerics_id()) {
    line += Cat("; it computes as ", worker.numerics_id(), ", so answers may differ");
  }
  return line;
}

std::string FormatWorkers(const v1::ListWorkersResponse& list) {
  int width = 0;
  for (const v1::WorkerState& worker : list.workers()) {
    width = std::max(width, static_cast<int>(worker.address().size()));
  }
  std::string text = list.workers().empty() ? "" : "Fleet\n";
  for (const v1::WorkerState& worker : list.workers()) {
    text += absl::StrFormat("  %-*s  %-4s  %s\n", width, worker.address(),
                            worker.up() ? "up" : "down", DescribeWorker(worker, list.workers(0)));
  }
  return text;
}

}  // namespace kvrelay::command
