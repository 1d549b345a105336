#include "common/transfer/nccl/communicator_table.h"

#include <algorithm>
#include <utility>

#include "common/base/status.h"

namespace kvrelay {
namespace {

constexpr Duration kMaxBackoff = std::chrono::minutes(10);
constexpr size_t kMaxBackoffs = 1024;

}  // namespace

std::shared_ptr<PeerCommunicator> CommunicatorTable::Find(const std::string& peer, TimePoint now) {
  const std::lock_guard lock(mutex_);
  const auto found = communicators_.find(peer);
  if (found == communicators_.end()) return nullptr;
  found->second.last_use = now;
  return found->second.communicator;
}

absl::StatusOr<std::vector<std::shared_ptr<PeerCommunicator>>> CommunicatorTable::Add(
    std::shared_ptr<PeerCommunicator> communicator, TimePoint now) {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<PeerCommunicator>> displaced;
  std::vector<Entry> others;
  int count = communicator->lanes.per_rank();
  for (const auto& [peer, entry] : communicators_) {
    if (peer == communicator->peer) {
      displaced.push_back(entry.communicator);
    } else {
      others.push_back(entry);
      count += entry.communicator->lanes.per_rank();
    }
  }
  std::ranges::sort(others, {}, &Entry::last_use);
  for (const auto& [other, last_use] : others) {
    if (count <= max_communicators_ || now - last_use < kIdleTime) break;
    displaced.push_back(other);
    count -= other->lanes.per_rank();
  }
  if (count > max_communicators_) {
    return Error(absl::StatusCode::kResourceExhausted, "too few of ", max_communicators_,
                 " links are free (--max-links)");
  }
  for (const auto& each : displaced) communicators_.erase(each->peer);
  Entry& entry = communicators_[communicator->peer];
  entry = {std::move(communicator), now};
  return displaced;
}

bool CommunicatorTable::Remove(const PeerCommunicator& communicator) {
  const std::lock_guard lock(mutex_);
  return std::erase_if(communicators_, [&](const auto& item) {
           return item.second.communicator.get() == &communicator;
         }) > 0;
}

void CommunicatorTable::NoteFailure(const std::string& peer, TimePoint now) {
  const std::lock_guard lock(mutex_);
  if (backoffs_.size() == kMaxBackoffs && !backoffs_.contains(peer)) {
    backoffs_.erase(
        std::ranges::min_element(backoffs_, {}, [](const auto& item) { return item.second.end; }));
  }
  Backoff& backoff = backoffs_[peer];
  backoff.length = std::min(std::max(2 * backoff.length, first_backoff_), kMaxBackoff);
  backoff.end = now + backoff.length;
}

void CommunicatorTable::NoteSuccess(const std::string& peer) {
  const std::lock_guard lock(mutex_);
  backoffs_.erase(peer);
}

bool CommunicatorTable::MayTry(const std::string& peer, TimePoint now) const {
  const std::lock_guard lock(mutex_);
  const auto found = backoffs_.find(peer);
  return found == backoffs_.end() || now >= found->second.end;
}

std::vector<std::shared_ptr<PeerCommunicator>> CommunicatorTable::All() const {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<PeerCommunicator>> all;
  all.reserve(communicators_.size());
  for (const auto& [peer, entry] : communicators_) all.push_back(entry.communicator);
  return all;
}

}  // namespace kvrelay
