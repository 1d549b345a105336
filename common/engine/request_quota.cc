#include "common/engine/request_quota.h"

#include <algorithm>

#include "common/base/refusals.h"
#include "common/base/status.h"

namespace kvrelay {

bool RequestQuota::Outranks(Tenant tenant, const Urgency& urgency, Tenant other_tenant,
                            const Urgency& other) {
  return tenant == other_tenant ? RankOf(urgency) < RankOf(other) : urgency.level() < other.level();
}

absl::Status RequestQuota::QueueFull(Duration backlog) const {
  return Overloaded(Cat("the caller has used its share of the worker's ", max_calls_,
                        " requests (--max-requests)"),
                    backlog);
}

bool RequestQuota::HasRoom(const RequestOwner& owner, int64_t num_extra) const {
  int64_t num_requests = num_requests_, num_calls = num_calls_;
  bool is_new_call = true;
  if (const auto known = accounts_.find(owner.tenant); known != accounts_.end()) {
    const Account& account = known->second;
    num_requests += account.num_requests;
    num_calls += account.num_calls;
    const auto call = account.num_call_requests.find(owner.call);
    is_new_call = call == account.num_call_requests.end();
    if (!is_new_call) {
      if (call->second >= max_calls_ + num_extra) return false;
      num_requests += call->second;
    }
  }
  return num_requests < 4 * max_calls_ + num_extra &&
         (!is_new_call || num_calls < 2 * max_calls_ + num_extra);
}

absl::StatusOr<bool> RequestQuota::Add(const RequestOwner& owner, const Urgency& urgency) {
  const TimePoint now = Clock::now();
  Duration backlog{};  // The longest wait among the requests that this one would queue behind.
  bool can_displace = false;
  for (const auto& [tenant, account] : accounts_) {
    can_displace |= account.last && Outranks(owner.tenant, urgency, tenant, *account.last);
    if (!account.first) continue;
    const Urgency& first = account.first->urgency;
    if (tenant == owner.tenant ? RankOf(first) <= RankOf(urgency)
                               : first.level() < urgency.level()) {
      backlog = std::max(backlog, now - account.first->arrival);
    }
  }
  // Until the engine's next step, both the request and the one that it displaces are counted.
  const bool displaces = !HasRoom(owner);
  if (displaces && !(can_displace && HasRoom(owner, max_calls_))) return QueueFull(backlog);
  if (backlog > Duration() && now + backlog > urgency.deadline) {
    return Overloaded(Cat("requests are queueing for ", ToSeconds(backlog),
                          " s, which is past this one's deadline"),
                      backlog);
  }

  Account& account = accounts_[owner.tenant];
  ++account.num_requests;
  ++num_requests_;
  if (owner.call == kNoCall || ++account.num_call_requests[owner.call] == 1) {
    ++account.num_calls;
    ++num_calls_;
  }
  return displaces;
}

void RequestQuota::Remove(const RequestOwner& owner) {
  Account& account = accounts_.at(owner.tenant);
  if (owner.call == kNoCall || --account.num_call_requests.at(owner.call) == 0) {
    account.num_call_requests.erase(owner.call);
    --account.num_calls;
    --num_calls_;
  }
  --num_requests_;
  if (--account.num_requests == 0) accounts_.erase(owner.tenant);
}

void RequestQuota::ClearQueued() {
  for (auto& [tenant, account] : accounts_) {
    account.first.reset();
    account.last.reset();
  }
}

void RequestQuota::NoteQueued(Tenant tenant, const Urgency& urgency, TimePoint arrival,
                              bool is_first_of_call) {
  Account& account = accounts_.at(tenant);
  if (!account.last || RankOf(urgency) > RankOf(*account.last)) account.last = urgency;
  if (!is_first_of_call) return;
  if (!account.first || std::pair(RankOf(urgency), arrival) <
                            std::pair(RankOf(account.first->urgency), account.first->arrival)) {
    account.first = Queued{urgency, arrival};
  }
}

}  // namespace kvrelay
