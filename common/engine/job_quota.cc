#include "common/engine/job_quota.h"

#include <algorithm>

#include "common/base/refusals.h"
#include "common/base/status.h"

namespace kvrelay {

bool JobQuota::Outranks(Tenant tenant, const Urgency& urgency, Tenant other_tenant,
                        const Urgency& other) {
  return tenant == other_tenant ? RankOf(urgency) < RankOf(other) : urgency.level() < other.level();
}

absl::Status JobQuota::QueueFull(Duration backlog) const {
  return Overloaded(Cat("the caller has used its share of the worker's ", max_requests_,
                        " requests (--max-requests)"),
                    backlog);
}

bool JobQuota::HasRoom(const JobOwner& owner, int64_t num_extra) const {
  int64_t num_jobs = num_jobs_, num_requests = num_requests_;
  bool is_new_request = true;
  if (const auto known = accounts_.find(owner.tenant); known != accounts_.end()) {
    const Account& account = known->second;
    num_jobs += account.num_jobs;
    num_requests += account.num_requests;
    const auto request = account.num_request_jobs.find(owner.request);
    is_new_request = request == account.num_request_jobs.end();
    if (!is_new_request) {
      if (request->second >= max_requests_ + num_extra) return false;
      num_jobs += request->second;
    }
  }
  return num_jobs < 4 * max_requests_ + num_extra &&
         (!is_new_request || num_requests < 2 * max_requests_ + num_extra);
}

absl::StatusOr<bool> JobQuota::Add(const JobOwner& owner, const Urgency& urgency) {
  const TimePoint now = Clock::now();
  Duration backlog{};  // the longest wait of a job that this one would queue behind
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
  // Until the engine has read its mail, both the job and the one that it displaces are counted.
  const bool displaces = !HasRoom(owner);
  if (displaces && !(can_displace && HasRoom(owner, max_requests_))) return QueueFull(backlog);
  if (backlog > Duration() && now + backlog > urgency.deadline) {
    return Overloaded(Cat("requests are queueing for ", ToSeconds(backlog),
                          " s, which is past this one's deadline"),
                      backlog);
  }

  Account& account = accounts_[owner.tenant];
  ++account.num_jobs;
  ++num_jobs_;
  if (owner.request == kSoleJob || ++account.num_request_jobs[owner.request] == 1) {
    ++account.num_requests;
    ++num_requests_;
  }
  return displaces;
}

void JobQuota::Remove(const JobOwner& owner) {
  Account& account = accounts_.at(owner.tenant);
  if (owner.request == kSoleJob || --account.num_request_jobs.at(owner.request) == 0) {
    account.num_request_jobs.erase(owner.request);
    --account.num_requests;
    --num_requests_;
  }
  --num_jobs_;
  if (--account.num_jobs == 0) accounts_.erase(owner.tenant);
}

void JobQuota::ClearQueued() {
  for (auto& [tenant, account] : accounts_) {
    account.first.reset();
    account.last.reset();
  }
}

void JobQuota::NoteQueued(Tenant tenant, const Urgency& urgency, TimePoint arrival,
                          bool is_foremost) {
  Account& account = accounts_.at(tenant);
  if (!account.last || RankOf(urgency) > RankOf(*account.last)) account.last = urgency;
  if (!is_foremost) return;
  if (!account.first || std::pair(RankOf(urgency), arrival) <
                            std::pair(RankOf(account.first->urgency), account.first->arrival)) {
    account.first = Queued{urgency, arrival};
  }
}

}  // namespace kvrelay
