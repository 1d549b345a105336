#include "common/model/weight_cache.h"

#include <unistd.h>
#include <xxhash.h>

#include <cerrno>
#include <chrono>
#include <fstream>
#include <thread>

#include "common/base/file_lock.h"
#include "common/base/log.h"
#include "common/base/random.h"
#include "common/base/status.h"
#include "common/base/user_folders.h"

namespace kvrelay {
namespace {

namespace fs = std::filesystem;

constexpr std::chrono::milliseconds kLockPollInterval{50};
constexpr std::chrono::minutes kLockLogInterval{1};

// Covers the name too, so that a file in the wrong place does not pass.
uint64_t Checksum(const std::string& name, std::span<const std::byte> bytes) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), XXH3_64bits(name.data(), name.size()));
}

}  // namespace

absl::Status WeightCache::Get(const std::string& name, std::span<std::byte> bytes,
                              absl::FunctionRef<absl::Status()> make) {
  if (Read(name, bytes)) return absl::OkStatus();
  KVRELAY_RETURN_IF_ERROR(make());
  if (!folder_.empty() && is_writable_) Write(name, bytes);
  return absl::OkStatus();
}

bool WeightCache::Has(const std::string& name) const {
  std::error_code ignored;
  return !folder_.empty() && fs::exists(folder_ / name, ignored);
}

bool WeightCache::Read(const std::string& name, std::span<std::byte> bytes) const {
  if (folder_.empty()) return false;
  std::ifstream file(folder_ / name, std::ios::binary);
  if (!file) return false;
  uint64_t checksum = 0;
  file.read(reinterpret_cast<char*>(bytes.data()), std::ssize(bytes));
  file.read(reinterpret_cast<char*>(&checksum), sizeof checksum);
  if (file && checksum == Checksum(name, bytes)) return true;
  LogWarning((folder_ / name).string(), " is damaged; making it again");
  std::error_code ignored;
  fs::remove(folder_ / name, ignored);
  return false;
}

std::shared_ptr<void> WeightCache::Lock(const std::string& name) const {
  if (folder_.empty()) return nullptr;
  std::error_code ignored;
  fs::create_directories(folder_, ignored);
  const fs::path path = folder_ / (name + ".lock");
  auto lock = std::make_shared<FileLock>(path);
  for (int num_polls = 0;; ++num_polls) {
    const absl::StatusOr<bool> is_ours = lock->TryAcquire();
    if (!is_ours.ok()) return nullptr;
    if (*is_ours) break;
    if (num_polls % (kLockLogInterval / kLockPollInterval) == 0) {
      LogInfo("waiting for another worker, which is quantising the same weights and holds ",
              path.string());
    }
    std::this_thread::sleep_for(kLockPollInterval);
  }
  // The file is removed while it is still locked, which FileLock allows for.
  return {lock.get(), [lock, path](void*) { unlink(path.c_str()); }};
}

void WeightCache::Write(const std::string& name, std::span<const std::byte> bytes) {
  const fs::path partial = folder_ / Cat(name, ".", RandomId(), ".partial");
  const uint64_t checksum = Checksum(name, bytes);
  std::error_code error;
  fs::create_directories(folder_, error);
  if (!error) {
    std::ofstream file(partial, std::ios::binary);
    file.write(reinterpret_cast<const char*>(bytes.data()), std::ssize(bytes));
    file.write(reinterpret_cast<const char*>(&checksum), sizeof checksum);
    file.close();
    if (!file) error.assign(errno, std::generic_category());
  }
  if (!error) fs::rename(partial, folder_ / name, error);
  if (!error) return;
  LogWarning("cannot keep quantised weights in ", folder_.string(), " (", error.message(),
             "), so the next start will quantise again; see --weight-cache");
  is_writable_ = false;
  fs::remove(partial, error);
}

fs::path DefaultWeightCacheFolder() { return UserCacheFolder() / "kvrelay/weights"; }

}  // namespace kvrelay
