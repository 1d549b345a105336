#include "common/kv/tiers/host_pages.h"

namespace kvrelay {

int64_t HostPages::num_pages() const {
  const std::lock_guard lock(mutex_);
  return std::ssize(order_);
}

HostPages::Page HostPages::Find(const PageDigest& digest) const {
  const std::lock_guard lock(mutex_);
  const auto found = places_.find(digest);
  return found == places_.end() ? nullptr : found->second->second;
}

void HostPages::Add(const PageDigest& digest, Page page) {
  const std::lock_guard lock(mutex_);
  if (places_.contains(digest)) return;
  places_[digest] = order_.emplace(order_.end(), digest, std::move(page));
  if (std::ssize(order_) <= max_pages_) return;
  places_.erase(order_.front().first);
  order_.pop_front();
}

void HostPages::Touch(std::span<const PageDigest> prefix) {
  const std::lock_guard lock(mutex_);
  for (size_t i = prefix.size(); i-- > 0;) {
    const auto found = places_.find(prefix[i]);
    if (found != places_.end()) order_.splice(order_.end(), order_, found->second);
  }
}

}  // namespace kvrelay
