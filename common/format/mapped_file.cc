#include "common/format/mapped_file.h"

#include <absl/cleanup/cleanup.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <ctime>
#include <optional>
#include <tuple>
#include <utility>

#include "common/base/status.h"
#include "common/format/bus_errors.h"

namespace kvrelay {
namespace {

bool operator==(const timespec& a, const timespec& b) {
  return std::tie(a.tv_sec, a.tv_nsec) == std::tie(b.tv_sec, b.tv_nsec);
}

}  // namespace

struct MappedFile::Mapping {
  ~Mapping() {
    explanation.reset();
    if (data != nullptr) munmap(data, opened.st_size);
  }

  // Nullopt if the path no longer leads to the file that is mapped.
  std::optional<struct stat> Stat() const {
    struct stat now {};
    const bool is_same =
        stat(path.c_str(), &now) == 0 && now.st_dev == opened.st_dev && now.st_ino == opened.st_ino;
    return is_same ? std::optional(now) : std::nullopt;
  }

  std::string path;
  struct stat opened {};
  timespec last_change{};
  char* data = nullptr;  // null for an empty file
  std::optional<BusErrorMessage> explanation;
};

absl::StatusOr<MappedFile> MappedFile::Open(const std::filesystem::path& path) {
  const auto failure = [&] {
    const int cause = errno;
    return absl::ErrnoToStatus(cause, Cat("cannot read ", path.string()));
  };
  // Without O_NONBLOCK, opening a pipe would wait for its writer.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return failure();
  const absl::Cleanup closer = [descriptor] { close(descriptor); };

  struct stat file;
  if (fstat(descriptor, &file) != 0) return failure();
  if (!S_ISREG(file.st_mode)) return InvalidArgument(path.string(), " is not a regular file");
  auto mapping = std::make_unique<Mapping>();
  mapping->path = path.string();
  mapping->opened = file;
  mapping->last_change = file.st_ctim;
  if (file.st_size == 0) return MappedFile(std::move(mapping));
  void* data = mmap(nullptr, file.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  if (data == MAP_FAILED) return failure();
  mapping->data = static_cast<char*>(data);
  mapping->explanation.emplace(
      std::string_view(mapping->data, file.st_size),
      Cat("error: cannot read ", path.string(),
          ": it was truncated while in use, or its disk has failed; start again\n"));
  return MappedFile(std::move(mapping));
}

MappedFile::MappedFile(std::unique_ptr<Mapping> mapping) : mapping_(std::move(mapping)) {}
MappedFile::MappedFile(MappedFile&&) noexcept = default;
MappedFile& MappedFile::operator=(MappedFile&&) noexcept = default;
MappedFile::~MappedFile() = default;

const std::string& MappedFile::path() const { return mapping_->path; }

std::string_view MappedFile::contents() const {
  return {mapping_->data, static_cast<size_t>(mapping_->opened.st_size)};
}

bool MappedFile::WasWritten() const {
  const std::optional<struct stat> now = mapping_->Stat();
  return now &&
         (now->st_size != mapping_->opened.st_size || now->st_mtim != mapping_->opened.st_mtim);
}

bool MappedFile::PollForChange() {
  const std::optional<struct stat> now = mapping_->Stat();
  if (!now || now->st_ctim == mapping_->last_change) return false;
  // A write that has just begun can go on without changing the file's timestamp again, so a change
  // keeps being reported until it is more than a second old.
  if (std::abs(std::time(nullptr) - now->st_ctim.tv_sec) > 1) mapping_->last_change = now->st_ctim;
  return true;
}

void MappedFile::ReleasePages() const {
  if (mapping_->data != nullptr) madvise(mapping_->data, contents().size(), MADV_DONTNEED);
}

absl::Status CheckNotWritten(std::span<const MappedFile> files) {
  for (const MappedFile& file : files) {
    if (!file.WasWritten()) continue;
    return Error(absl::StatusCode::kDataLoss, file.path(),
                 " was written to while it was being loaded; start again once it is complete");
  }
  return absl::OkStatus();
}

}  // namespace kvrelay
