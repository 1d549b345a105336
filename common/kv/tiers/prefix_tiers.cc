#include "common/kv/tiers/prefix_tiers.h"

#include <algorithm>
#include <limits>
#include <memory>
#include <utility>

#include "common/base/check.h"
#include "common/base/log.h"

namespace kvrelay {
namespace {

constexpr int64_t kMaxBacklogBytes = 64 << 20;
constexpr std::chrono::seconds kMaxPinTime(2);
constexpr int kNumLoadThreads = 4;
constexpr int kNumPrefetchedPages = 16;
constexpr int kMaxWaitingTasks = 1 << 16;

// Each page of a prefix counts as a little older than the one before it, so it is deleted first.
auto TimeOfPage(std::filesystem::file_time_type now, int64_t index) {
  return now - std::chrono::microseconds(index);
}

}  // namespace

PrefixTiers::PrefixTiers(const TierOptions& options, const KvGeometry& geometry, uint64_t model_key)
    : format_(geometry, model_key),
      host_(options.memory_bytes / format_.size_bytes()),
      writes_(1, kMaxWaitingTasks),
      copies_(1, kMaxWaitingTasks),
      // Every load holds pages, so the pool limits their number.
      loads_(kNumLoadThreads, std::numeric_limits<int>::max()) {
  if (!options.folder.empty()) folder_.emplace(options.folder, options.folder_bytes);
}

int PrefixTiers::CountStored(std::span<const Token> tokens, CacheScope scope) const {
  const std::vector<PageDigest> digests = format_.DigestsOf(tokens, scope);
  // A page outlives those that follow it, so bisection finds the end.
  const auto end = std::ranges::partition_point(digests, [this](const PageDigest& digest) {
    return host_.Find(digest) || (folder_ && folder_->Contains(digest));
  });
  return static_cast<int>(end - digests.begin()) * format_.page_size();
}

void PrefixTiers::Load(TierTransfer transfer, absl::AnyInvocable<void(int)> done) {
  const Tenant tenant = transfer.scope.tenant;
  auto load = [this, transfer = std::optional(std::move(transfer)),
               done = std::move(done)]() mutable {
    const int num_tokens = LoadPages(*transfer);
    transfer.reset();
    done(num_tokens);
  };
  KVRELAY_CHECK(loads_.Submit(std::move(load), tenant));
}

int PrefixTiers::LoadPages(const TierTransfer& transfer) {
  const std::vector<PageDigest> digests = format_.DigestsOf(transfer.tokens, transfer.scope);
  const int num_pages = std::ssize(digests);
  int index = transfer.first_token / format_.page_size();
  const auto scatter = [&](std::string_view page) {
    return format_.Scatter(page, transfer.pages, transfer.tokens, index, digests[index]);
  };
  std::string buffer;
  for (int prefetched = index; index < num_pages; ++index) {
    if (const HostPages::Page page = host_.Find(digests[index]); page && scatter(*page)) {
      Count(&TierStats::num_loaded_from_memory);
      continue;
    }
    if (!folder_ || !folder_->Contains(digests[index])) break;
    for (prefetched = std::max(prefetched, index);
         prefetched < std::min(index + kNumPrefetchedPages, num_pages); ++prefetched) {
      folder_->Prefetch(digests[prefetched]);
    }
    buffer.resize(format_.size_bytes());
    const absl::Status read = folder_->Read(digests[index], buffer);
    if (absl::IsNotFound(read)) break;
    if (!read.ok() || !scatter(buffer)) {
      folder_->Remove(digests[index]);  // It is written again once it has been computed.
      Count(&TierStats::num_damaged);
      break;
    }
    Count(&TierStats::num_loaded_from_disk);
  }
  return index * format_.page_size();
}

void PrefixTiers::Save(TierTransfer transfer) {
  const int64_t num_new =
      (std::ssize(transfer.tokens) - transfer.first_token) / format_.page_size();
  const bool is_queued =
      copies_.Submit([this, transfer = std::move(transfer), deadline = Clock::now() + kMaxPinTime] {
        CopyOut(transfer, deadline);
      });
  if (!is_queued) Count(&TierStats::num_dropped, num_new);
}

void PrefixTiers::CopyOut(const TierTransfer& transfer, TimePoint deadline) {
  const std::vector<PageDigest> digests = format_.DigestsOf(transfer.tokens, transfer.scope);
  const int first = transfer.first_token / format_.page_size();
  const FileTime now = FileTime::clock::now();
  // A tier takes no more of a prefix than it holds, as the later pages would displace the first.
  const int64_t host_end = std::min<int64_t>(std::ssize(digests), host_.max_pages());
  int64_t disk_end = 0;
  if (folder_) {
    disk_end = std::min<int64_t>(std::ssize(digests), folder_->NumPagesKept(format_.size_bytes()));
    const auto touch = [this, now, known = std::vector(digests.begin(), digests.begin() + first)] {
      for (int i = 0; i < std::ssize(known); ++i) folder_->Touch(known[i], TimeOfPage(now, i));
    };
    if (!writes_.Submit(touch)) disk_end = 0;
  }

  host_.Touch(digests);
  for (int i = first; i < std::max(host_end, disk_end); ++i) {
    if (i < disk_end && !AwaitBacklog(deadline)) {
      Count(&TierStats::num_dropped, std::exchange(disk_end, 0) - i);
    }
    const auto page = std::make_shared<const std::string>(
        format_.Gather(transfer.pages, transfer.tokens, i, digests[i]));
    if (i < host_end) host_.Add(digests[i], page);
    if (i >= disk_end) continue;
    const std::lock_guard lock(mutex_);
    const bool is_queued = writes_.Submit([this, digest = digests[i], page, now, i] {
      WritePage(digest, *page, TimeOfPage(now, i));
    });
    if (is_queued) {
      backlog_bytes_ += std::ssize(*page);
    } else {
      ++stats_.num_dropped;
    }
  }
  host_.Touch(digests);
}

// Returns whether the backlog has room for another page by `deadline`.
bool PrefixTiers::AwaitBacklog(TimePoint deadline) {
  std::unique_lock lock(mutex_);
  return written_.wait_until(lock, deadline, [this] { return backlog_bytes_ < kMaxBacklogBytes; });
}

void PrefixTiers::WritePage(const PageDigest& digest, const std::string& page, FileTime time) {
  const bool is_new = !folder_->Touch(digest, time);
  const absl::Status status = is_new ? folder_->Write(digest, page, time) : absl::OkStatus();
  const std::lock_guard lock(mutex_);
  backlog_bytes_ -= std::ssize(page);
  written_.notify_one();
  if (is_new) ++(status.ok() ? stats_.num_written : stats_.num_dropped);
  if (status.ok() || Clock::now() < next_warning_) return;
  next_warning_ = Clock::now() + std::chrono::minutes(1);
  LogWarning(status.message());
}

void PrefixTiers::Count(int64_t TierStats::*counter, int64_t num_pages) {
  const std::lock_guard lock(mutex_);
  stats_.*counter += num_pages;
}

TierStats PrefixTiers::stats() const {
  const std::lock_guard lock(mutex_);
  TierStats stats = stats_;
  stats.num_in_memory = host_.num_pages();
  return stats;
}

}  // namespace kvrelay
