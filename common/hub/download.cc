#include "common/hub/download.h"

#include <algorithm>
#include <optional>
#include <thread>
#include <utility>

#include "common/base/clock.h"
#include "common/base/file.h"
#include "common/base/file_lock.h"
#include "common/base/log.h"
#include "common/base/status.h"
#include "common/hub/checksum.h"
#include "common/hub/partial_blob.h"
#include "common/hub/progress.h"

namespace kvrelay::hub {
namespace {

namespace fs = std::filesystem;
using absl::StatusCode;

constexpr Duration kLockPollInterval = std::chrono::milliseconds(50);

// Compares by size, or by checksum if the server gave no size.
bool HasContentsOf(const fs::path& path, const RemoteFile& file) {
  std::error_code error;
  const auto size_bytes = static_cast<int64_t>(fs::file_size(path, error));
  if (error) return false;
  return file.size_bytes ? size_bytes == *file.size_bytes : VerifyChecksum(path, file.etag).ok();
}

// Waits for the lock for as long as its holder's download keeps growing.
absl::Status WaitForLock(FileLock& lock, const RemoteFile& file, const RepoCache& cache,
                         const HubOptions& options) {
  const TimePoint start = Clock::now();
  TimePoint last_growth = start;
  int64_t last_bytes = 0;
  bool announced = false;
  while (true) {
    KVRELAY_ASSIGN_OR_RETURN(const bool acquired, lock.TryAcquire());
    if (acquired) return absl::OkStatus();
    const TimePoint now = Clock::now();
    const int64_t num_bytes = cache.BytesOnDisk(file.etag);
    if (std::exchange(last_bytes, num_bytes) != num_bytes) last_growth = now;
    if (now - last_growth > options.lock_timeout) {
      return Error(StatusCode::kDeadlineExceeded, "another process holds ",
                   cache.Lock(file.etag).string(), " and is not advancing; stop it and try again");
    }
    if (now - start > std::chrono::seconds(1) && !std::exchange(announced, true)) {
      LogInfo("waiting for another process to download ", file.name);
    }
    std::this_thread::sleep_for(kLockPollInterval);
  }
}

absl::Status ReceiveRest(RemoteRepo& remote, const RemoteFile& file, PartialBlob& partial,
                         const HubOptions& options) {
  Progress progress(options.progress, file.name, partial.size_bytes(), file.size_bytes);
  const RemoteRepo::Sink store = [&](int64_t offset, std::string_view bytes) {
    if (file.size_bytes && offset + std::ssize(bytes) > *file.size_bytes) {
      return Error(StatusCode::kDataLoss, "it is longer than its ", *file.size_bytes, " bytes");
    }
    if (offset == 0 && partial.size_bytes() > 0) KVRELAY_RETURN_IF_ERROR(partial.Clear());
    KVRELAY_RETURN_IF_ERROR(partial.Append(bytes));
    progress.Update(partial.size_bytes());
    return absl::OkStatus();
  };

  int64_t furthest_bytes = partial.size_bytes();
  int num_failures = 0;
  // If the size is unknown, the file is complete when a response ends without an error.
  while (partial.size_bytes() != file.size_bytes) {
    absl::Status status = remote.Read(file, partial.size_bytes(), store);
    if (status.ok() && file.size_bytes && partial.size_bytes() < *file.size_bytes) {
      status = Error(StatusCode::kUnavailable, "it ended after ", partial.size_bytes(), " of ",
                     *file.size_bytes, " bytes");
    }
    num_failures = partial.size_bytes() > furthest_bytes ? 0 : num_failures + 1;
    furthest_bytes = std::max(furthest_bytes, partial.size_bytes());
    if (!remote.WaitToRetry(status, num_failures)) return status;
  }
  return absl::OkStatus();
}

absl::Status FetchBlob(RemoteRepo& remote, const RemoteFile& file, const fs::path& blob,
                       const HubOptions& options) {
  PartialBlob partial(blob);
  KVRELAY_RETURN_IF_ERROR(partial.Open(file.size_bytes.value_or(0)));

  // A damaged download gets one more try from the start, since the resumed part may be at fault. So
  // does one that another process has deleted as abandoned.
  absl::Status status;
  for (int round = 0; round < 2; ++round) {
    status = ReceiveRest(remote, file, partial, options);
    if (status.ok()) status = VerifyChecksum(partial.path(), file.etag);
    if (status.ok()) status = partial.Publish();
    // On a file system without working locks, another process may have finished first and deleted
    // our file.
    if (status.ok() || HasContentsOf(blob, file)) return absl::OkStatus();
    if (!absl::IsDataLoss(status) && IsPresent(partial.path())) break;
    KVRELAY_RETURN_IF_ERROR(partial.Clear());
  }
  return status;
}

}  // namespace

absl::Status Download(RemoteRepo& remote, const RemoteFile& file, const RepoCache& cache,
                      const std::string& commit, const HubOptions& options) {
  // This needs no lock, so it works in a cache that is mounted read-only.
  if (HasContentsOf(cache.Snapshot(commit) / file.name, file)) return absl::OkStatus();
  if (cache.Has(commit, file.name)) {
    LogWarning("the cached ", file.name, " is damaged; fetching it again");
  }
  KVRELAY_RETURN_IF_ERROR(cache.Prepare(commit));
  FileLock lock(cache.Lock(file.etag));
  KVRELAY_RETURN_IF_ERROR(WaitForLock(lock, file, cache, options));

  const fs::path blob = cache.Blob(file.etag);
  if (!HasContentsOf(blob, file)) {
    KVRELAY_RETURN_IF_ERROR(
        Annotate(FetchBlob(remote, file, blob, options), Cat("cannot download ", file.name)));
  }
  return cache.Link(commit, file.name, file.etag);
}

}  // namespace kvrelay::hub
