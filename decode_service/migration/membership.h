#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "common/base/clock.h"

namespace kvrelay {

// Remembers the peers that have left DNS without draining. Such a peer will probably come back with
// its disk, at another address, and until then nobody can say that a session does not exist.
// Thread-safe.
class Membership {
 public:
  static constexpr std::chrono::minutes kMemory{10};

  // Takes the addresses that DNS now gives, and returns the missing peers. A peer stays missing
  // until another has joined in its place, or kMemory has passed.
  std::vector<std::string> Update(const std::vector<std::string>& present, TimePoint now);
  // The peer has no sessions left, so it will not be missed.
  void NoteDrained(const std::string& address, TimePoint now);

 private:
  std::mutex mutex_;
  std::set<std::string> present_;
  std::map<std::string, TimePoint> drained_;
  std::deque<std::pair<std::string, TimePoint>> missing_;  // Oldest first.
};

}  // namespace kvrelay
