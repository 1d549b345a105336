#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <utility>

#include "common/kv/tiers/stored_page.h"

namespace kvrelay {

// The prefix cache's tier in host memory. The least recently used page makes room for a new one.
// Thread-safe.
class HostPages {
 public:
  using Page = std::shared_ptr<const std::string>;

  explicit HostPages(int64_t max_bytes) : max_bytes_(max_bytes) {}

  int64_t max_bytes() const { return max_bytes_; }
  int64_t size_bytes() const;

  // Returns null if the page is not here.
  Page Find(const PageDigest& digest) const;
  void Add(const PageDigest& digest, Page page);
  // Marks the pages of a prefix as used, such that each outlives those that follow it.
  void Touch(std::span<const PageDigest> prefix);

 private:
  using Order = std::list<std::pair<PageDigest, Page>>;

  const int64_t max_bytes_;
  mutable std::mutex mutex_;
  int64_t size_bytes_ = 0;
  Order order_;  // The most recently used page is last.
  std::map<PageDigest, Order::iterator> places_;
};

}  // namespace kvrelay
