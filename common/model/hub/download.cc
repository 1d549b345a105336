#include "common/model/hub/download.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <thread>

#include "common/base/clock.h"
#include "common/base/file_lock.h"
#include "common/base/log.h"
#include "common/base/status.h"
#include "common/model/hub/checksum.h"
#include "common/model/hub/progress.h"

namespace kvrelay::hub {
namespace {

namespace fs = std::filesystem;
using absl::StatusCode;

constexpr Duration kLockPollInterval = std::chrono::milliseconds(50);

// The start of a blob, kept beside it until it is whole.
class PartialBlob {
 public:
  explicit PartialBlob(const fs::path& blob) : blob_(blob), path_(blob.string() + ".incomplete") {}
  PartialBlob(const PartialBlob&) = delete;
  PartialBlob& operator=(const PartialBlob&) = delete;
  ~PartialBlob() {
    if (fd_ >= 0) close(fd_);
  }

  const fs::path& path() const { return path_; }
  int64_t size_bytes() const { return size_bytes_; }

  absl::Status Open() {
    fd_ = open(path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    if (fd_ < 0) return Failure();
    size_bytes_ = lseek(fd_, 0, SEEK_END);
    return absl::OkStatus();
  }

  absl::Status Clear() {
    size_bytes_ = 0;
    return ftruncate(fd_, 0) == 0 ? absl::OkStatus() : Failure();
  }

  absl::Status Append(std::string_view bytes) {
    while (!bytes.empty()) {
      const ssize_t num_written = write(fd_, bytes.data(), bytes.size());
      if (num_written < 0) return Failure();
      bytes.remove_prefix(num_written);
      size_bytes_ += num_written;
    }
    return absl::OkStatus();
  }

  absl::Status Publish() {
    const bool done = fsync(fd_) == 0 && std::rename(path_.c_str(), blob_.c_str()) == 0;
    return done ? absl::OkStatus() : Failure();
  }

 private:
  absl::Status Failure() const {
    const int cause = errno;
    return absl::ErrnoToStatus(cause, Cat("cannot write ", path_.string()));
  }

  fs::path blob_;
  fs::path path_;
  int fd_ = -1;
  int64_t size_bytes_ = 0;
};

// Waits for as long as the holder's download keeps growing.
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
    if (offset + std::ssize(bytes) > file.size_bytes) {
      return Error(StatusCode::kDataLoss, "it is longer than its ", file.size_bytes, " bytes");
    }
    if (offset == 0) KVRELAY_RETURN_IF_ERROR(partial.Clear());
    KVRELAY_RETURN_IF_ERROR(partial.Append(bytes));
    progress.Update(partial.size_bytes());
    return absl::OkStatus();
  };

  int64_t furthest_bytes = partial.size_bytes();
  int num_failures = 0;
  while (partial.size_bytes() < file.size_bytes) {
    absl::Status status = remote.Read(file, partial.size_bytes(), store);
    if (status.ok() && partial.size_bytes() < file.size_bytes) {
      status = Error(StatusCode::kUnavailable, "it ended after ", partial.size_bytes(), " of ",
                     file.size_bytes, " bytes");
    }
    num_failures = partial.size_bytes() > furthest_bytes ? 0 : num_failures + 1;
    furthest_bytes = std::max(furthest_bytes, partial.size_bytes());
    if (!WaitToRetry(status, num_failures, options)) return status;
  }
  return absl::OkStatus();
}

absl::Status FetchBlob(RemoteRepo& remote, const RemoteFile& file, const fs::path& blob,
                       const HubOptions& options) {
  PartialBlob partial(blob);
  KVRELAY_RETURN_IF_ERROR(partial.Open());
  if (partial.size_bytes() > file.size_bytes) KVRELAY_RETURN_IF_ERROR(partial.Clear());

  // The part that was resumed may be the damaged one, so damage earns one try from the start.
  absl::Status status;
  for (int round = 0; round < 2; ++round) {
    status = ReceiveRest(remote, file, partial, options);
    if (status.ok()) status = VerifyChecksum(partial.path(), file.etag);
    if (!absl::IsDataLoss(status)) break;
    KVRELAY_RETURN_IF_ERROR(partial.Clear());
  }
  return status.ok() ? partial.Publish() : status;
}

}  // namespace

absl::Status Download(RemoteRepo& remote, const RemoteFile& file, const RepoCache& cache,
                      const std::string& commit, const HubOptions& options) {
  KVRELAY_RETURN_IF_ERROR(cache.Prepare(commit));
  FileLock lock(cache.Lock(file.etag));
  KVRELAY_RETURN_IF_ERROR(WaitForLock(lock, file, cache, options));

  const fs::path blob = cache.Blob(file.etag);
  std::error_code missing;
  if (fs::file_size(blob, missing) != static_cast<uintmax_t>(file.size_bytes)) {
    KVRELAY_RETURN_IF_ERROR(
        Annotate(FetchBlob(remote, file, blob, options), Cat("cannot download ", file.name)));
  }
  return cache.Link(commit, file.name, file.etag);
}

}  // namespace kvrelay::hub
