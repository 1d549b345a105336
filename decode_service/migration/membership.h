#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "common/base/clock.h"

namespace kvrelay {

// Remembers the peers that have left DNS without giving their sessions away. Each will probably be
// back with its disk, at another address. Thread-safe.
class Membership {
 public:
  static constexpr std::chrono::minutes kMemory{10};

  // Returns those that are missing from `present`: until another has joined, or kMemory has passed.
  std::vector<std::string> Update(const std::vector<std::string>& present, TimePoint now);
  void NoteVacated(const std::string& address, TimePoint now);

 private:
  std::mutex mutex_;
  std::set<std::string> present_;
  std::map<std::string, TimePoint> vacated_;
  std::deque<std::pair<std::string, TimePoint>> missing_;  // oldest first
};

}  // namespace kvrelay
