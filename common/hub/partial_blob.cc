#include "common/hub/partial_blob.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstdio>
#include <string>

#include "common/base/random.h"
#include "common/base/status.h"

namespace kvrelay::hub {
namespace {

namespace fs = std::filesystem;

constexpr char kInfix[] = ".kvrelay-";
constexpr char kSuffix[] = ".incomplete";

// A download that has not grown for this long is deleted once it has been copied, so that a pull
// that keeps being killed does not fill the disk. If its writer is alive after all, it starts
// again.
constexpr auto kAbandonedAfter = std::chrono::minutes(1);

bool IsAbandoned(const fs::path& path) {
  std::error_code error;
  const fs::file_time_type written = fs::last_write_time(path, error);
  return !error && fs::file_time_type::clock::now() - written > kAbandonedAfter;
}

}  // namespace

PartialBlob::PartialBlob(const fs::path& blob)
    : blob_(blob), path_(Cat(blob.string(), kInfix, RandomId(), kSuffix)) {}

PartialBlob::~PartialBlob() {
  if (fd_ >= 0) close(fd_);
  if (size_bytes_ == 0) unlink(path_.c_str());
}

absl::Status PartialBlob::Open(int64_t max_bytes) {
  const std::vector<fs::path> others = ListOthers();
  fs::path longest;
  int64_t longest_bytes = 0;
  std::error_code error;
  for (const fs::path& other : others) {
    const auto other_bytes = static_cast<int64_t>(fs::file_size(other, error));
    if (error || other_bytes <= longest_bytes || other_bytes > max_bytes) continue;
    longest = other;
    longest_bytes = other_bytes;
  }
  // If the copy fails, as it does on a full disk, the download just starts from the beginning.
  const bool copy_failed = !longest.empty() && !fs::copy_file(longest, path_, error);
  if (copy_failed) unlink(path_.c_str());
  for (const fs::path& other : others) {
    if (copy_failed || IsAbandoned(other)) unlink(other.c_str());
  }

  fd_ = open(path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
  if (fd_ < 0) return Failure();
  size_bytes_ = lseek(fd_, 0, SEEK_END);
  return absl::OkStatus();
}

absl::Status PartialBlob::Clear() {
  // The file is replaced and not truncated, so that a process that is copying it still gets a
  // prefix.
  if (fd_ >= 0) close(fd_);
  unlink(path_.c_str());
  size_bytes_ = 0;
  fd_ = open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_APPEND | O_CLOEXEC, 0666);
  return fd_ >= 0 ? absl::OkStatus() : Failure();
}

absl::Status PartialBlob::Append(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t num_written = write(fd_, bytes.data(), bytes.size());
    if (num_written < 0) return Failure();
    bytes.remove_prefix(num_written);
    size_bytes_ += num_written;
  }
  return absl::OkStatus();
}

absl::Status PartialBlob::Publish() {
  if (fsync(fd_) != 0 || std::rename(path_.c_str(), blob_.c_str()) != 0) return Failure();
  for (const fs::path& other : ListOthers()) unlink(other.c_str());
  return absl::OkStatus();
}

std::vector<fs::path> PartialBlob::ListOthers() const {
  const std::string etag = blob_.filename();
  std::vector<fs::path> others;
  std::error_code error;
  for (fs::directory_iterator entry(blob_.parent_path(), error), end; !error && entry != end;
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    const bool is_partial = name == etag + kSuffix || name.starts_with(etag + kInfix);
    if (is_partial && name != path_.filename()) others.push_back(entry->path());
  }
  return others;
}

absl::Status PartialBlob::Failure() const {
  const int cause = errno;
  return absl::ErrnoToStatus(cause, Cat("cannot write ", path_.string()));
}

}  // namespace kvrelay::hub
