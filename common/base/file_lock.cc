#include "common/base/file_lock.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "common/base/status.h"

namespace kvrelay {

absl::StatusOr<bool> FileLock::TryAcquire() {
  Release();
  fd_ = open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0664);
  if (fd_ < 0 || flock(fd_, LOCK_EX | LOCK_NB) != 0) {
    const int cause = errno;
    if (cause == EWOULDBLOCK) return false;
    return absl::ErrnoToStatus(cause, Cat("cannot lock ", path_.string()));
  }
  // Some holders delete the file as they let go, and a lock on a deleted file excludes nobody.
  struct stat status {};
  return fstat(fd_, &status) == 0 && status.st_nlink > 0;
}

void FileLock::Release() {
  if (fd_ >= 0) close(fd_);
  fd_ = -1;
}

}  // namespace kvrelay
