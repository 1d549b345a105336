#include "decode_service/migration/reservations.h"

#include <algorithm>

namespace kvrelay {

Reservations::Hold Reservations::Reserve(const Creation& creation, TimePoint deadline,
                                         const std::stop_token& cancel) {
  const Tenant tenant = creation.tenant;
  const auto is_taken = [&](const std::string& name) { return names_.contains({tenant, name}); };
  const auto is_free = [&] {
    return !keys_.contains({tenant, creation.key}) &&
           std::ranges::none_of(creation.names, is_taken);
  };
  std::unique_lock lock(mutex_);
  if (!released_.wait_until(lock, cancel, deadline, is_free)) return nullptr;
  for (const std::string& name : creation.names) {
    if (!name.empty()) names_.emplace(tenant, name);
  }
  if (!creation.key.empty()) keys_.emplace(tenant, creation.key);
  lock.unlock();
  return {this, [this, creation](const void*) {
            const std::lock_guard releasing(mutex_);
            for (const std::string& name : creation.names) names_.erase({creation.tenant, name});
            keys_.erase({creation.tenant, creation.key});
            released_.notify_all();
          }};
}

bool Reservations::Has(Tenant tenant, const std::string& name, const std::string& key) const {
  const std::lock_guard lock(mutex_);
  return names_.contains({tenant, name}) || keys_.contains({tenant, key});
}

}  // namespace kvrelay
