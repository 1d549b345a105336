#pragma once

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include <cstdint>
#include <map>
#include <optional>
#include <utility>

#include "common/base/clock.h"
#include "common/engine/urgency.h"

namespace kvrelay {

// Decides which jobs an engine takes. Not thread-safe.
//
// Nobody may hold more places than would remain free, so some always remain for a newcomer. A
// tenant by itself gets `max_requests` requests, and a request by itself as many jobs. All tenants
// together stay below twice as many requests and four times as many jobs.
class JobQuota {
 public:
  explicit JobQuota(int max_requests) : max_requests_(max_requests) {}

  // Counts the job, unless there is no room for it or it would be queued past its deadline. Returns
  // whether it gets in only by displacing a queued job that it outranks.
  absl::StatusOr<bool> Add(const JobOwner& owner, const Urgency& urgency);
  void Remove(const JobOwner& owner);

  bool HasRoom(const JobOwner& owner) const { return HasRoom(owner, /*num_extra=*/0); }
  absl::Status QueueFull(Duration backlog) const;

  // After each step, the engine lists the queued jobs anew. Only a request's foremost job stands in
  // the way of a later request.
  void ClearQueued();
  void NoteQueued(Tenant tenant, const Urgency& urgency, TimePoint arrival, bool is_foremost);

  // Whether a job goes before another whenever they compete.
  static bool Outranks(Tenant tenant, const Urgency& urgency, Tenant other_tenant,
                       const Urgency& other);
  using Rank = std::pair<int, int>;
  static Rank RankOf(const Urgency& urgency) { return {urgency.level(), urgency.priority}; }

 private:
  struct Queued {
    Urgency urgency;
    TimePoint arrival;
  };

  struct Account {
    int64_t num_jobs = 0;
    int64_t num_requests = 0;
    std::map<RequestKey, int> num_request_jobs;
    // The most urgent of its queued jobs, and the least.
    std::optional<Queued> first;
    std::optional<Urgency> last;
  };

  bool HasRoom(const JobOwner& owner, int64_t num_extra) const;

  const int64_t max_requests_;
  std::map<Tenant, Account> accounts_;  // of the tenants that have jobs
  int64_t num_jobs_ = 0;
  int64_t num_requests_ = 0;
};

}  // namespace kvrelay
