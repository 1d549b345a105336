#pragma once

#include <absl/functional/any_invocable.h>

#include <condition_variable>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "common/base/clock.h"
#include "common/base/work_queue.h"
#include "common/kv/tiers/host_pages.h"
#include "common/kv/tiers/page_folder.h"
#include "common/kv/tiers/stored_page.h"
#include "common/kv/tiers/tier_options.h"

namespace kvrelay {

// The whole pages of a prefix, of which the tiers are to get or to give some.
struct TierTransfer {
  PinnedPages pages;
  std::vector<Token> tokens;
  CacheScope scope;
  int first_token = 0;         // The destination has the tokens before this one.
  int first_window_token = 0;  // A load writes no window page before this one.
};

// The prefix cache's lower tiers, in host memory and on disk.
//
// A sequence's pages are copied here when it ends, and not when the pool evicts them. An eviction
// thus never waits for a copy, and a worker that is killed has little to lose.
//
// The pages' attachments are stored too, as far as the pool still has them. A prefix can be loaded
// only if it ends at a hybrid's snapshot, or in a whole sliding window.
//
// Thread-safe. Load() and Save() return at once, and work on threads of their own.
class PrefixTiers {
 public:
  PrefixTiers(const TierOptions& options, const KvGeometry& geometry, uint64_t model_key);

  // About how many leading tokens could be loaded. It looks for a few files, but reads none.
  int CountStored(std::span<const Token> tokens, CacheScope scope) const;

  // Writes pages up to the first that is missing or damaged, and releases `transfer.pages`. Then it
  // calls `done` with the number of leading tokens that are in place.
  void Load(TierTransfer transfer, absl::AnyInvocable<void(int)> done);
  // Copies the new pages, and marks all as recently used. The pages stay pinned for about two
  // seconds at most. What the disk cannot take in that time is dropped.
  void Save(TierTransfer transfer);

  TierStats stats() const;

 private:
  using FileTime = std::filesystem::file_time_type;

  // One page or attachment of a prefix.
  struct Item {
    const StoredPageFormat* format;
    int index;
    PageDigest digest;
  };

  bool Contains(const PageDigest& digest) const;
  std::vector<Item> ListItems(const TierTransfer& transfer, int first_page,
                              int first_window_page) const;
  int LoadPages(const TierTransfer& transfer);
  void CopyOut(const TierTransfer& transfer, TimePoint deadline);
  bool AwaitBacklog(TimePoint deadline);
  void WritePage(const PageDigest& digest, const std::string& page, FileTime time);
  void Count(int64_t TierStats::*counter, int64_t num_pages = 1);

  const StoredPageFormat format_;
  const StoredPageFormat attachment_format_;
  const SlidingWindow window_;
  const bool has_attachments_;
  const int64_t whole_page_bytes_;  // Of a stored page together with its window page.
  HostPages host_;
  std::optional<PageFolder> folder_;

  mutable std::mutex mutex_;  // Guards the next four members.
  std::condition_variable written_;
  int64_t backlog_bytes_ = 0;  // Pages that have been copied out and wait for the disk.
  TimePoint next_warning_;
  TierStats stats_;

  // Last, since their tasks use all of the above. Copies submit writes, so they must end first.
  // They do no I/O themselves, so that a disk that hangs cannot keep pages pinned.
  WorkQueue writes_;
  WorkQueue copies_;
  WorkQueue loads_;
};

}  // namespace kvrelay
