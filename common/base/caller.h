#pragma once

#include <memory>
#include <string>

#include "common/base/clock.h"
#include "common/base/tenant.h"

namespace kvrelay {

// The authenticated identity and the headers of one call. CallGate counts the call as open until
// the last copy of its Caller is destroyed.
struct Caller {
  Tenant tenant = kNoTenant;
  // The `priority=N` of the caller's key, which ranks it against other tenants. Lower goes first.
  int granted_priority = 0;
  std::string traceparent;  // Empty, or already validated.
  std::string idempotency_key;
  TimePoint deadline = TimePoint::max();
  std::shared_ptr<const void> pass;
};

}  // namespace kvrelay
