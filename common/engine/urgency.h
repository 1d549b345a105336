// What decides a job's turn: how urgent it is, and whose it is.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

#include "common/base/clock.h"
#include "common/base/tenant.h"

namespace kvrelay {

// The priorities that a request may have. Lower ones go first.
inline constexpr int kMaxPriority = 1000;
inline constexpr int kMinPriority = -kMaxPriority;
// That of moving a session, for which another worker waits. It goes before every tenant's work.
inline constexpr int kMovePriority = kMinPriority - 1;

struct Urgency {
  // Orders the job among those of its own tenant.
  int priority = 0;
  // When its caller gives up. The engine refuses a job that would still be queued by then.
  TimePoint deadline = TimePoint::max();
  // What the keys file grants the caller's key.
  int granted_priority = 0;

  // Orders the job against those of other tenants. Tenants on one level share the worker equally.
  int level() const { return priority == kMovePriority ? kMovePriority : granted_priority; }
};

// The same for all jobs of one request, which has a job for each of its prompts.
using RequestKey = uint64_t;
// That of a job which is a request by itself.
inline constexpr RequestKey kSoleJob = 0;

// The top bit keeps keys apart from job ids, which stand in for kSoleJob.
inline RequestKey KeyOfRequest(std::string_view id) {
  return id.empty() ? kSoleJob : std::hash<std::string_view>()(id) | uint64_t{1} << 63;
}

struct JobOwner {
  Tenant tenant = kNoTenant;
  RequestKey request = kSoleJob;
};

}  // namespace kvrelay
