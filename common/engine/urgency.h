// What decides a request's turn: how urgent it is, and whose it is.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

#include "common/base/clock.h"
#include "common/base/priority.h"
#include "common/base/tenant.h"

namespace kvrelay {

// The priority of moving a session. Another worker waits for that, so it goes before the work of
// every tenant.
inline constexpr int kMovePriority = kMinPriority - 1;

struct Urgency {
  // Orders the request among those of its own tenant. A lower one goes first.
  int priority = 0;
  // When the caller gives up. The engine refuses a request that would still be queued by then.
  TimePoint deadline = TimePoint::max();
  // The priority that the keys file grants to the caller's key.
  int granted_priority = 0;

  // Orders the request against those of other tenants. Tenants on one level get equal shares.
  int level() const { return priority == kMovePriority ? kMovePriority : granted_priority; }
};

// A client's call makes one request for each of its prompts. Those requests have the same key.
using CallKey = uint64_t;
// The key of a request that counts as a call by itself.
inline constexpr CallKey kNoCall = 0;

// The top bit keeps keys apart from request handles, which stand in for kNoCall in the order.
inline CallKey CallKeyOf(std::string_view request_id) {
  if (request_id.empty()) return kNoCall;
  return std::hash<std::string_view>()(request_id) | uint64_t{1} << 63;
}

struct RequestOwner {
  Tenant tenant = kNoTenant;
  CallKey call = kNoCall;
};

}  // namespace kvrelay
