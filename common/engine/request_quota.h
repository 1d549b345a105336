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

// Decides which requests an engine accepts. Not thread-safe.
//
// A client's call makes one request for each of its prompts. A tenant that is alone may have
// `max_calls` calls, and one call may have `max_calls` requests. All tenants together stay below
// 2 * `max_calls` calls and 4 * `max_calls` requests. A tenant's own load counts twice against
// those totals, so it can take only half of what the others leave, and a newcomer finds room.
class RequestQuota {
 public:
  explicit RequestQuota(int max_calls) : max_calls_(max_calls) {}

  // Counts the request, unless there is no room for it or it would be queued past its deadline.
  // Returns whether it gets in only by displacing a queued request that it outranks.
  absl::StatusOr<bool> Add(const RequestOwner& owner, const Urgency& urgency);
  void Remove(const RequestOwner& owner);

  bool HasRoom(const RequestOwner& owner) const { return HasRoom(owner, /*num_extra=*/0); }
  absl::Status QueueFull(Duration backlog) const;

  // After each step, the engine lists the queued requests anew. Of a call's requests, only the
  // first in the order stands in the way of a later call.
  void ClearQueued();
  void NoteQueued(Tenant tenant, const Urgency& urgency, TimePoint arrival, bool is_first_of_call);

  // Whether a request goes before another whenever they compete.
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
    int64_t num_requests = 0;
    int64_t num_calls = 0;
    std::map<CallKey, int> num_call_requests;
    // The most urgent of the tenant's queued requests, and the least.
    std::optional<Queued> first;
    std::optional<Urgency> last;
  };

  bool HasRoom(const RequestOwner& owner, int64_t num_extra) const;

  const int64_t max_calls_;
  std::map<Tenant, Account> accounts_;  // Only tenants that have requests are here.
  int64_t num_requests_ = 0;
  int64_t num_calls_ = 0;
};

}  // namespace kvrelay
