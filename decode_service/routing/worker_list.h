#pragma once

#include <mutex>

#include "common/worker/worker.h"
#include "kvrelay/v1/inference.pb.h"

namespace kvrelay {

class PrefillFleet;

// The state of this worker, its prefill workers and its peers, for people to look at. Nothing is
// asked of any worker until somebody looks. Thread-safe.
class WorkerList {
 public:
  // `fleet` must outlive this.
  WorkerList(PrefillFleet& fleet, const RoleContext& context) : fleet_(fleet), context_(context) {}

  // Blocks for as long as a silent worker is waited for. Calls in quick succession share one
  // survey, so that the other workers' cost does not grow with the number of callers.
  v1::ListWorkersResponse Get();

 private:
  v1::ListWorkersResponse Survey() const;

  PrefillFleet& fleet_;
  const RoleContext context_;
  std::mutex mutex_;  // Guards the next two members, and is held during a survey.
  v1::ListWorkersResponse latest_;
  TimePoint expiry_;
};

}  // namespace kvrelay
