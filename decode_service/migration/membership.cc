#include "decode_service/migration/membership.h"

#include <algorithm>

namespace kvrelay {

std::vector<std::string> Membership::Update(const std::vector<std::string>& present,
                                            TimePoint now) {
  const std::lock_guard lock(mutex_);
  const auto is_old = [now](const auto& item) { return now - item.second > kMemory; };
  std::erase_if(drained_, is_old);
  std::erase_if(missing_, is_old);
  std::set<std::string> next(present.begin(), present.end());
  for (const std::string& address : present_) {
    if (!next.contains(address) && drained_.erase(address) == 0)
      missing_.emplace_back(address, now);
  }
  for (const std::string& address : next) {
    if (present_.contains(address) || missing_.empty()) continue;
    const auto same =
        std::ranges::find_if(missing_, [&](const auto& item) { return item.first == address; });
    missing_.erase(same == missing_.end() ? missing_.begin() : same);
  }
  present_ = std::move(next);

  std::vector<std::string> missing;
  for (const auto& [address, since] : missing_) missing.push_back(address);
  return missing;
}

void Membership::NoteDrained(const std::string& address, TimePoint now) {
  const std::lock_guard lock(mutex_);
  drained_[address] = now;
}

}  // namespace kvrelay
