#include "common/model/offload_folder.h"

#include <absl/strings/str_format.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/vfs.h>
#include <unistd.h>
#include <xxhash.h>

#include <cerrno>
#include <cstring>
#include <map>
#include <stdexcept>
#include <thread>

#include "common/base/file_lock.h"
#include "common/base/log.h"
#include "common/base/random.h"
#include "common/base/status.h"
#include "common/format/mapped_file.h"

namespace kvrelay {
namespace {

namespace fs = std::filesystem;

// The lock only saves work. Each writer has a temporary file of its own, because on some shared
// file systems flock(2) succeeds for everyone.
constexpr char kLockName[] = "kvrelay.lock";
constexpr char kPartialSuffix[] = ".partial";

// The system cannot drop dirty pages, so a writer syncs after this many bytes.
constexpr size_t kMaxUnsyncedBytes = 8 << 20;

std::string HexDigest(const void* data, size_t size) {
  const XXH128_hash_t hash = XXH3_128bits(data, size);
  return absl::StrFormat("%016x%016x", hash.high64, hash.low64);
}

std::string FileNameOf(const PackingRecipe& recipe) {
  std::string text = recipe.layout;
  for (const std::span<const std::byte> source : recipe.sources) {
    text += HexDigest(source.data(), source.size());
  }
  return HexDigest(text.data(), text.size()) + ".packed";
}

// A file ends in a checksum. Its name is the seed, so that a file in the wrong place does not pass.
uint64_t SeedOf(const fs::path& path) {
  const std::string name = path.filename();
  return XXH3_64bits(name.data(), name.size());
}

bool IsIntact(const MappedFile& file, size_t size_bytes) {
  const std::string_view contents = file.contents();
  if (contents.size() != size_bytes + sizeof(uint64_t)) return false;
  const uint64_t checksum = XXH3_64bits_withSeed(contents.data(), size_bytes, SeedOf(file.path()));
  return std::memcmp(&contents[size_bytes], &checksum, sizeof checksum) == 0;
}

// NOT_FOUND if there is no such file, and DATA_LOSS if it is damaged.
absl::StatusOr<MappedFile> MapChecked(const fs::path& path, size_t size_bytes) {
  KVRELAY_ASSIGN_OR_RETURN(MappedFile file, MappedFile::Open(path));
  if (IsIntact(file, size_bytes)) return file;
  return Error(absl::StatusCode::kDataLoss, path.string(), " is damaged");
}

// Deletes what killed writers left: the temporary files that nobody has written to for `age`.
void RemoveAbandonedFiles(const fs::path& folder, Duration age) {
  std::error_code error, ignored;
  for (fs::directory_iterator it(folder, error), end; !error && it != end; it.increment(error)) {
    const fs::path& path = it->path();
    if (!path.filename().string().starts_with("kvrelay.") || path.extension() != kPartialSuffix) {
      continue;
    }
    const fs::file_time_type written = fs::last_write_time(path, ignored);
    if (!ignored && fs::file_time_type::clock::now() - written >= age) unlink(path.c_str());
  }
}

bool NeedsWriting(const absl::Status& status) {
  return absl::IsNotFound(status) || absl::IsDataLoss(status);
}

// A file that is renamed to its target once it is complete. It is written with write(2), because
// through a mapping, a full disk would be a signal and not an error.
class PartialFile {
 public:
  PartialFile(fs::path path, fs::path target) : path_(std::move(path)), target_(std::move(target)) {
    if (!hash_) throw std::bad_alloc();
    XXH3_64bits_reset_withSeed(hash_.get(), SeedOf(target_));
    descriptor_ = open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0644);
    Check(descriptor_ >= 0);
  }
  PartialFile(const PartialFile&) = delete;
  PartialFile& operator=(const PartialFile&) = delete;
  ~PartialFile() {
    if (descriptor_ >= 0) close(descriptor_);
    unlink(path_.c_str());
  }

  // Publish() reports a failure.
  void Append(std::span<const std::byte> bytes) {
    XXH3_64bits_update(hash_.get(), bytes.data(), bytes.size());
    while (error_ == 0 && !bytes.empty()) {
      const size_t size = std::min(bytes.size(), kMaxUnsyncedBytes - unsynced_bytes_);
      const ssize_t written = write(descriptor_, bytes.data(), size);
      if (written < 0) {
        Check(errno == EINTR);
        continue;
      }
      bytes = bytes.subspan(written);
      unsynced_bytes_ = (unsynced_bytes_ + written) % kMaxUnsyncedBytes;
      if (unsynced_bytes_ == 0) Check(fdatasync(descriptor_) == 0);
    }
  }

  absl::Status Publish() {
    const uint64_t checksum[] = {XXH3_64bits_digest(hash_.get())};
    Append(std::as_bytes(std::span(checksum)));
    if (error_ == 0) Check(fdatasync(descriptor_) == 0);
    if (error_ == 0) Check(std::rename(path_.c_str(), target_.c_str()) == 0);
    if (error_ == 0) return absl::OkStatus();
    return absl::ErrnoToStatus(error_, Cat("cannot write to ", path_.parent_path().string()));
  }

 private:
  void Check(bool succeeded) {
    if (!succeeded) error_ = errno;
  }

  const fs::path path_;
  const fs::path target_;
  const std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> hash_{XXH3_createState(),
                                                                       XXH3_freeState};
  int descriptor_ = -1;
  int error_ = 0;
  size_t unsynced_bytes_ = 0;
};

class OffloadFolder final : public WeightStore {
 public:
  OffloadFolder(fs::path folder, Duration timeout)
      : folder_(std::move(folder)), timeout_(timeout) {}

  std::shared_ptr<const std::byte> GetOrPack(const PackingRecipe& recipe,
                                             const Packer& pack) override {
    const fs::path path = folder_ / FileNameOf(recipe);
    absl::StatusOr<MappedFile> file = MapChecked(path, recipe.size_bytes);
    if (absl::IsDataLoss(file.status())) LogWarning(file.status().message(), "; writing it again");
    if (NeedsWriting(file.status())) file = Write(path, recipe, pack);
    if (!file.ok()) throw std::runtime_error(Cat("--offload-dir: ", file.status().message()));
    const auto owner = std::make_shared<MappedFile>(*std::move(file));
    const auto* bytes = reinterpret_cast<const std::byte*>(owner->contents().data());
    kept_[bytes] = owner;
    return {owner, bytes};
  }

  // This costs one stat(2) as long as nothing has touched the file. A write moves the file's time
  // of change before it alters a byte, so a check after the reading misses none that the reader
  // saw.
  void CheckUnchanged(const std::byte* bytes) override {
    const std::shared_ptr<MappedFile> file = kept_.at(bytes).lock();
    if (!file->PollForChange() || IsIntact(*file, file->contents().size() - sizeof(uint64_t)))
      return;
    // The checkpoint is closed by now, so there is nothing to pack the matrix from again.
    LogError("--offload-dir: ", file->path(),
             " was overwritten while in use; exiting, and the next start will write it again");
    _exit(1);
  }

 private:
  absl::StatusOr<MappedFile> Write(const fs::path& path, const PackingRecipe& recipe,
                                   const Packer& pack) {
    const size_t size_bytes = recipe.size_bytes;
    FileLock lock(folder_ / kLockName);
    const TimePoint deadline = Clock::now() + timeout_;
    for (;;) {
      KVRELAY_ASSIGN_OR_RETURN(const bool is_ours, lock.TryAcquire());
      // Another worker that starts beside this one is likely to be writing the same matrix.
      absl::StatusOr<MappedFile> file = MapChecked(path, size_bytes);
      if (!NeedsWriting(file.status())) return file;
      if (is_ours) break;
      if (Clock::now() > deadline) {
        return Error(absl::StatusCode::kDeadlineExceeded, "another process has held ",
                     (folder_ / kLockName).string(), " for ", ToSeconds(timeout_),
                     " s; end it, or choose another folder");
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    RemoveAbandonedFiles(folder_, timeout_);
    PartialFile partial(folder_ / Cat("kvrelay.", RandomId(), kPartialSuffix), path);
    pack([&partial](std::span<const std::byte> piece) { partial.Append(piece); });
    // Otherwise the folder could keep new weights under the name of the old, for every later start.
    if (FileNameOf(recipe) != path.filename()) {
      return absl::DataLossError(
          "the checkpoint was written to while it was being loaded; start again once it is "
          "complete");
    }
    KVRELAY_RETURN_IF_ERROR(partial.Publish());
    return MapChecked(path, size_bytes);
  }

  const fs::path folder_;
  const Duration timeout_;
  std::map<const std::byte*, std::weak_ptr<MappedFile>> kept_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<WeightStore>> OpenOffloadFolder(const fs::path& folder,
                                                               Duration timeout) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) {
    return absl::ErrnoToStatus(error.value(),
                               Cat("--offload-dir: cannot create ", folder.string()));
  }
  if (struct statfs system{};
      statfs(folder.c_str(), &system) == 0 && system.f_type == TMPFS_MAGIC) {
    LogWarning("--offload-dir ", folder.string(), " is in memory (tmpfs), so it saves none");
  }
  return std::make_unique<OffloadFolder>(folder, timeout);
}

}  // namespace kvrelay
