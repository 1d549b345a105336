#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <set>
#include <stop_token>
#include <string>
#include <utility>
#include <vector>

#include "common/base/clock.h"
#include "common/base/tenant.h"

namespace kvrelay {

// A call that makes sessions.
struct Creation {
  Tenant tenant = kNoTenant;
  std::vector<std::string> names;  // one for each session; any may be empty
  std::string key;                 // the same for each try of the call, or empty
};

// The names and creation keys of the sessions that this worker is about to make. Thread-safe.
class Reservations {
 public:
  // The reservation ends when the last copy of this has gone.
  using Hold = std::shared_ptr<const void>;

  // Waits until no other call has any of them. Null if `deadline` or `cancel` comes first.
  Hold Reserve(const Creation& creation, TimePoint deadline, const std::stop_token& cancel);
  // Whether the name or the key is reserved. An empty one never is.
  bool Has(Tenant tenant, const std::string& name, const std::string& key) const;

 private:
  using Set = std::set<std::pair<Tenant, std::string>>;

  mutable std::mutex mutex_;  // guards what follows
  std::condition_variable_any released_;
  Set names_;
  Set keys_;
};

}  // namespace kvrelay
