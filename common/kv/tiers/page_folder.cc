#include "common/kv/tiers/page_folder.h"

#include <absl/strings/escaping.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <thread>
#include <tuple>
#include <vector>

#include "common/base/clock.h"
#include "common/base/random.h"
#include "common/base/status.h"
#include "common/base/units.h"

namespace kvrelay {
namespace {

namespace fs = std::filesystem;

constexpr char kSizeFileName[] = "kvrelay-cache-size";
constexpr std::string_view kPageSuffix = ".kvpage";
// Another process may hold the lock for a sweep, or may be frozen with it.
constexpr std::chrono::seconds kLockTimeout(2);

// A sweep reads the whole folder, so it frees an eighth of the limit at once.
int64_t SweepTarget(int64_t max_bytes) { return max_bytes - max_bytes / 8; }

int64_t SizeOnDisk(int64_t size_bytes) {
  constexpr int64_t kBlockBytes = 4096;
  return CeilDiv(size_bytes, kBlockBytes) * kBlockBytes;
}

// Whether it is the name of a page, or of one that was being written.
bool IsPageName(std::string_view name) {
  constexpr size_t kNumDigits = 2 * sizeof(PageDigest);
  return name.find_first_not_of("0123456789abcdef") == kNumDigits && name.ends_with(kPageSuffix);
}

// Only this user may read a new file, since it holds prompts. O_NONBLOCK keeps a pipe in a file's
// place from blocking.
class OpenFile {
 public:
  OpenFile(const fs::path& path, int flags)
      : fd_(open(path.c_str(), flags | O_CLOEXEC | O_NONBLOCK | O_NOFOLLOW, 0600)) {}
  OpenFile(const OpenFile&) = delete;
  ~OpenFile() {
    if (fd_ >= 0) close(fd_);
  }

  int fd() const { return fd_; }

 private:
  const int fd_;
};

absl::Status CannotWrite(const fs::path& folder, int error) {
  return Error(absl::StatusCode::kFailedPrecondition, "cannot write to --cache-dir ",
               folder.string(), ": ", std::generic_category().message(error));
}

}  // namespace

PageFolder::PageFolder(fs::path path, int64_t max_bytes)
    : path_(std::move(path)), max_bytes_(max_bytes) {}

absl::Status PageFolder::Prepare() const {
  std::error_code error;
  fs::create_directories(path_, error);
  if (error) return CannotWrite(path_, error.value());
  const OpenFile size_file(path_ / kSizeFileName, O_RDWR | O_CREAT);
  return size_file.fd() < 0 ? CannotWrite(path_, errno) : absl::OkStatus();
}

fs::path PageFolder::PathOf(const PageDigest& digest) const {
  return path_ /
         Cat(absl::BytesToHexString({reinterpret_cast<const char*>(digest.data()), digest.size()}),
             kPageSuffix);
}

int64_t PageFolder::NumPagesKept(int64_t page_bytes) const {
  return SweepTarget(max_bytes_) / SizeOnDisk(page_bytes);
}

bool PageFolder::Contains(const PageDigest& digest) const {
  return access(PathOf(digest).c_str(), R_OK) == 0;
}

void PageFolder::Prefetch(const PageDigest& digest) const {
  posix_fadvise(OpenFile(PathOf(digest), O_RDONLY).fd(), 0, 0, POSIX_FADV_WILLNEED);
}

absl::Status PageFolder::Read(const PageDigest& digest, std::span<char> page) const {
  const OpenFile file(PathOf(digest), O_RDONLY);
  if (file.fd() < 0 && errno == ENOENT) return absl::NotFoundError("the page has been swept");
  const bool is_whole = lseek(file.fd(), 0, SEEK_END) == std::ssize(page) &&
                        pread(file.fd(), page.data(), page.size(), 0) == std::ssize(page);
  return is_whole ? absl::OkStatus() : absl::DataLossError("the page is damaged");
}

void PageFolder::Remove(const PageDigest& digest) const {
  std::error_code ignored;
  fs::remove(PathOf(digest), ignored);
}

bool PageFolder::Touch(const PageDigest& digest, fs::file_time_type time) const {
  std::error_code error;
  fs::last_write_time(PathOf(digest), time, error);
  return !error;
}

absl::Status PageFolder::Write(const PageDigest& digest, std::string_view page,
                               fs::file_time_type time) const {
  KVRELAY_RETURN_IF_ERROR(Prepare());  // The folder may have been deleted to clear the cache.
  // The lock lasts until the page is there, so that no sweep counts the folder without it.
  const OpenFile size_file(path_ / kSizeFileName, O_RDWR);
  KVRELAY_RETURN_IF_ERROR(MakeRoom(size_file.fd(), SizeOnDisk(std::ssize(page))));

  const fs::path partial = PathOf(digest).replace_extension(Cat(".", RandomId(), kPageSuffix));
  const OpenFile file(partial, O_WRONLY | O_CREAT | O_EXCL);
  if (file.fd() < 0) return CannotWrite(path_, errno);
  errno = ENOSPC;  // A short write sets none.
  if (write(file.fd(), page.data(), page.size()) != std::ssize(page) ||
      rename(partial.c_str(), PathOf(digest).c_str()) != 0) {
    const int error = errno;
    unlink(partial.c_str());
    return CannotWrite(path_, error);
  }
  Touch(digest, time);
  return absl::OkStatus();
}

// Locks the size file, and adds `size_bytes` to its total. The total is never too low. It is too
// high after a failed write or a removal, until the next sweep.
absl::Status PageFolder::MakeRoom(int size_file, int64_t size_bytes) const {
  for (const TimePoint end = Clock::now() + kLockTimeout; flock(size_file, LOCK_EX | LOCK_NB) != 0;
       std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
    if (errno != EWOULDBLOCK || Clock::now() > end) return CannotWrite(path_, errno);
  }
  int64_t record[2] = {};  // The total, and its complement to detect damage.
  const bool is_intact = pread(size_file, record, sizeof record, 0) == sizeof record &&
                         record[0] == ~record[1] && record[0] >= 0;
  if (!is_intact || record[0] > max_bytes_ - size_bytes) {
    record[0] = Sweep(std::min(SweepTarget(max_bytes_), max_bytes_ - size_bytes));
  }
  record[0] += size_bytes;
  record[1] = ~record[0];
  if (pwrite(size_file, record, sizeof record, 0) < 0) return CannotWrite(path_, errno);
  if (record[0] <= max_bytes_) return absl::OkStatus();
  return Error(absl::StatusCode::kResourceExhausted, "--cache-dir ", path_.string(),
               " is full of pages that cannot be deleted");
}

// Deletes the least recently used pages until at most `target_bytes` remain. Returns what does.
int64_t PageFolder::Sweep(int64_t target_bytes) const {
  std::vector<std::tuple<time_t, int64_t, int64_t, std::string>> pages;
  int64_t total = 0;
  std::error_code error;
  for (fs::directory_iterator entry(path_, error), end; entry != end; entry.increment(error)) {
    struct stat status {};
    std::string name = entry->path().filename();
    if (!IsPageName(name) || lstat(entry->path().c_str(), &status) != 0) continue;
    total += SizeOnDisk(status.st_size);
    pages.emplace_back(status.st_mtim.tv_sec, status.st_mtim.tv_nsec, SizeOnDisk(status.st_size),
                       std::move(name));
  }
  std::ranges::sort(pages);
  for (const auto& [seconds, nanoseconds, size_bytes, name] : pages) {
    if (total <= target_bytes) break;
    fs::remove(path_ / name, error);
    if (!error) total -= size_bytes;
  }
  return total;
}

}  // namespace kvrelay
