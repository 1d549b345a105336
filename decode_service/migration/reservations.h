#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <set>
#include <stop_token>
#include <string>
#include <utility>

#include "common/base/clock.h"
#include "common/base/tenant.h"
#include "decode_service/serving/session_directory.h"

namespace kvrelay {

// The names and creation keys of the sessions that this worker is about to make. Thread-safe.
class Reservations {
 public:
  // The reservation ends when the last copy of this has gone.
  using Hold = std::shared_ptr<const void>;

  // Waits until no other call has reserved any of the creation's names or its key. Returns null if
  // `deadline` or `cancel` comes first.
  Hold Reserve(const Creation& creation, TimePoint deadline, const std::stop_token& cancel);
  // Whether the name or the key is reserved. An empty one never is.
  bool Has(Tenant tenant, const std::string& name, const std::string& key) const;

 private:
  using Set = std::set<std::pair<Tenant, std::string>>;

  mutable std::mutex mutex_;  // Guards the members below.
  std::condition_variable_any released_;
  Set names_;
  Set keys_;
};

}  // namespace kvrelay
