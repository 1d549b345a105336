#include "common/kv/tiers/prefix_tiers.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <memory>
#include <utility>

#include "common/base/check.h"
#include "common/base/log.h"
#include "common/base/units.h"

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
      attachment_format_(geometry, model_key, /*is_of_attachments=*/true),
      window_(geometry.window),
      has_attachments_(window_.size > 0 || geometry.StateBytes() > 0),
      whole_page_bytes_(format_.size_bytes() +
                        (window_.size > 0 ? attachment_format_.size_bytes() : 0)),
      host_(options.memory_bytes),
      writes_(1, kMaxWaitingTasks),
      copies_(1, kMaxWaitingTasks),
      // Every load holds pages, so the pool limits their number.
      loads_(kNumLoadThreads, std::numeric_limits<int>::max()) {
  if (!options.folder.empty()) folder_.emplace(options.folder, options.folder_bytes);
}

bool PrefixTiers::Contains(const PageDigest& digest) const {
  return host_.Find(digest) || (folder_ && folder_->Contains(digest));
}

int PrefixTiers::CountStored(std::span<const Token> tokens, CacheScope scope) const {
  const int page_size = format_.page_size();
  std::vector<PageDigest> digests = format_.DigestsOf(tokens, scope);
  // A page outlives those that follow it, so bisection finds the end.
  int end = static_cast<int>(
      std::ranges::partition_point(digests, std::bind_front(&PrefixTiers::Contains, this)) -
      digests.begin());
  if (!has_attachments_) return end * page_size;

  digests = attachment_format_.DigestsOf(tokens.first(end * page_size), scope);
  // Without a window, only the last page needs its attachment.
  const auto first_needed = [&] {
    return std::clamp(window_.FirstSlot(end * page_size) / page_size, 0, std::max(0, end - 1));
  };
  for (int page = end - 1; page >= first_needed(); --page) {
    if (!Contains(digests[page])) end = page;
  }
  return end * page_size;
}

// The pages from `first_page` on, each followed by its attachment if the table has that.
std::vector<PrefixTiers::Item> PrefixTiers::ListItems(const TierTransfer& transfer, int first_page,
                                                      int first_window_page) const {
  const std::vector<PageDigest> digests = format_.DigestsOf(transfer.tokens, transfer.scope);
  std::vector<PageDigest> attached;
  if (has_attachments_) attached = attachment_format_.DigestsOf(transfer.tokens, transfer.scope);
  std::vector<Item> items;
  for (int i = first_page; i < std::ssize(digests); ++i) {
    items.push_back({&format_, i, digests[i]});
    if (has_attachments_ && i >= first_window_page && transfer.pages.HasAttachment(i)) {
      items.push_back({&attachment_format_, i, attached[i]});
    }
  }
  return items;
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
  const int page_size = format_.page_size();
  const std::vector<Item> items = ListItems(transfer, transfer.first_token / page_size,
                                            transfer.first_window_token / page_size);
  std::string buffer;
  for (size_t i = 0, prefetched = 0; i < items.size(); ++i) {
    const Item& item = items[i];
    const auto scatter = [&](std::string_view page) {
      return item.format->Scatter(page, transfer.pages, transfer.tokens, item.index, item.digest);
    };
    if (const HostPages::Page page = host_.Find(item.digest); page && scatter(*page)) {
      Count(&TierStats::num_loaded_from_memory);
      continue;
    }
    if (!folder_ || !folder_->Contains(item.digest)) return item.index * page_size;
    for (prefetched = std::max(prefetched, i);
         prefetched < std::min(i + kNumPrefetchedPages, items.size()); ++prefetched) {
      folder_->Prefetch(items[prefetched].digest);
    }
    buffer.resize(item.format->size_bytes());
    const absl::Status read = folder_->Read(item.digest, buffer);
    if (absl::IsNotFound(read)) return item.index * page_size;
    if (!read.ok() || !scatter(buffer)) {
      folder_->Remove(item.digest);  // It is written again once it has been computed.
      Count(&TierStats::num_damaged);
      return item.index * page_size;
    }
    Count(&TierStats::num_loaded_from_disk);
  }
  return static_cast<int>(std::ssize(transfer.tokens)) / page_size * page_size;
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
  const std::vector<Item> items = ListItems(transfer, 0, 0);
  const auto first =
      std::ranges::lower_bound(items, transfer.first_token / format_.page_size(), {}, &Item::index);
  const FileTime now = FileTime::clock::now();
  // A tier takes no more of a prefix than it holds, as the later pages would displace the first.
  const int64_t num_pages = std::ssize(transfer.tokens) / format_.page_size();
  const int64_t host_end = std::min(num_pages, host_.max_bytes() / whole_page_bytes_);
  int64_t disk_end = 0;
  if (folder_) {
    disk_end = std::min(num_pages, folder_->NumPagesKept(whole_page_bytes_));
    const auto touch = [this, now, known = std::vector(items.begin(), first)] {
      for (const Item& item : known) folder_->Touch(item.digest, TimeOfPage(now, item.index));
    };
    if (!writes_.Submit(touch)) disk_end = 0;
  }

  std::vector<PageDigest> digests(items.size());
  std::ranges::transform(items, digests.begin(), &Item::digest);
  host_.Touch(digests);
  for (const Item& item : std::span(first, items.end())) {
    const int i = item.index;
    if (i < disk_end && !AwaitBacklog(deadline)) {
      Count(&TierStats::num_dropped, std::exchange(disk_end, 0) - i);
    }
    if (i >= std::max(host_end, disk_end)) break;
    const auto page = std::make_shared<const std::string>(
        item.format->Gather(transfer.pages, transfer.tokens, i, item.digest));
    if (i < host_end && std::ssize(*page) <= host_.max_bytes()) host_.Add(item.digest, page);
    if (i >= disk_end) continue;
    const std::lock_guard lock(mutex_);
    const bool is_queued = writes_.Submit([this, digest = item.digest, page, now, i] {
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
  stats.num_in_memory = CeilDiv(host_.size_bytes(), whole_page_bytes_);
  return stats;
}

}  // namespace kvrelay
