#include "common/transfer/link_table.h"

#include <algorithm>
#include <utility>

#include "common/base/status.h"

namespace kvrelay {
namespace {

constexpr Duration kLongestPause = std::chrono::minutes(10);
constexpr size_t kMaxPauses = 1024;

}  // namespace

std::shared_ptr<Link> LinkTable::Find(const std::string& peer, TimePoint now) {
  const std::lock_guard lock(mutex_);
  const auto found = links_.find(peer);
  if (found == links_.end()) return nullptr;
  found->second.last_use = now;
  return found->second.link;
}

absl::StatusOr<std::shared_ptr<Link>> LinkTable::Add(std::shared_ptr<Link> link, TimePoint now) {
  const std::lock_guard lock(mutex_);
  auto old = links_.find(link->peer);
  if (old == links_.end() && std::ssize(links_) >= max_links_) {
    old =
        std::ranges::min_element(links_, {}, [](const auto& item) { return item.second.last_use; });
    if (now - old->second.last_use < kIdleTime) {
      return Error(absl::StatusCode::kResourceExhausted, "all ", max_links_,
                   " links are in use (--max-links)");
    }
  }
  std::shared_ptr<Link> displaced =
      old == links_.end() ? nullptr : links_.extract(old).mapped().link;
  Entry& entry = links_[link->peer];
  entry = {std::move(link), now};
  return displaced;
}

bool LinkTable::Remove(const Link& link) {
  const std::lock_guard lock(mutex_);
  return std::erase_if(links_, [&](const auto& item) { return item.second.link.get() == &link; }) >
         0;
}

void LinkTable::NoteFailure(const std::string& peer, TimePoint now) {
  const std::lock_guard lock(mutex_);
  if (pauses_.size() == kMaxPauses && !pauses_.contains(peer)) {
    pauses_.erase(
        std::ranges::min_element(pauses_, {}, [](const auto& item) { return item.second.end; }));
  }
  Pause& pause = pauses_[peer];
  pause.length = std::min(std::max(2 * pause.length, first_pause_), kLongestPause);
  pause.end = now + pause.length;
}

void LinkTable::NoteSuccess(const std::string& peer) {
  const std::lock_guard lock(mutex_);
  pauses_.erase(peer);
}

bool LinkTable::MayTry(const std::string& peer, TimePoint now) const {
  const std::lock_guard lock(mutex_);
  const auto found = pauses_.find(peer);
  return found == pauses_.end() || now >= found->second.end;
}

std::vector<std::shared_ptr<Link>> LinkTable::All() const {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<Link>> all;
  all.reserve(links_.size());
  for (const auto& [peer, entry] : links_) all.push_back(entry.link);
  return all;
}

}  // namespace kvrelay
