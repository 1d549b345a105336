#include "common/kv/tiers/host_pages.h"

namespace kvrelay {

int64_t HostPages::size_bytes() const {
  const std::lock_guard lock(mutex_);
  return size_bytes_;
}

HostPages::Page HostPages::Find(const PageDigest& digest) const {
  const std::lock_guard lock(mutex_);
  const auto found = places_.find(digest);
  return found == places_.end() ? nullptr : found->second->second;
}

void HostPages::Add(const PageDigest& digest, Page page) {
  const std::lock_guard lock(mutex_);
  if (places_.contains(digest)) return;
  size_bytes_ += std::ssize(*page);
  places_[digest] = order_.emplace(order_.end(), digest, std::move(page));
  for (; size_bytes_ > max_bytes_; order_.pop_front()) {
    size_bytes_ -= std::ssize(*order_.front().second);
    places_.erase(order_.front().first);
  }
}

void HostPages::Touch(std::span<const PageDigest> prefix) {
  const std::lock_guard lock(mutex_);
  for (size_t i = prefix.size(); i-- > 0;) {
    const auto found = places_.find(prefix[i]);
    if (found != places_.end()) order_.splice(order_.end(), order_, found->second);
  }
}

}  // namespace kvrelay
