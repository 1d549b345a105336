#include "common/model/weight_cache.h"

#include <xxhash.h>

#include <cerrno>
#include <fstream>

#include "common/base/log.h"
#include "common/base/random.h"
#include "common/base/status.h"
#include "common/base/user_folders.h"

namespace kvrelay {
namespace {

namespace fs = std::filesystem;

// Covers the name too, so that a file in the wrong place does not pass.
uint64_t Checksum(const std::string& name, std::span<const std::byte> bytes) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), XXH3_64bits(name.data(), name.size()));
}

}  // namespace

absl::Status WeightCache::Get(const std::string& name, std::span<std::byte> bytes,
                              absl::FunctionRef<absl::Status()> make) {
  if (!folder_.empty() && Read(name, bytes)) return absl::OkStatus();
  KVRELAY_RETURN_IF_ERROR(make());
  if (!folder_.empty() && is_writable_) Write(name, bytes);
  return absl::OkStatus();
}

bool WeightCache::Read(const std::string& name, std::span<std::byte> bytes) const {
  std::ifstream file(folder_ / name, std::ios::binary);
  if (!file) return false;
  uint64_t checksum = 0;
  file.read(reinterpret_cast<char*>(bytes.data()), std::ssize(bytes));
  file.read(reinterpret_cast<char*>(&checksum), sizeof checksum);
  if (file && checksum == Checksum(name, bytes)) return true;
  LogWarning((folder_ / name).string(), " is damaged; quantising that matrix again");
  return false;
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
