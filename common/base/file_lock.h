#pragma once

#include <absl/status/statusor.h>

#include <filesystem>

namespace kvrelay {

// An exclusive flock(2), the kind that huggingface_hub takes. It ends with this object or with
// its process, so a crash leaves no stale lock. Not thread-safe; two objects exclude each other.
class FileLock {
 public:
  explicit FileLock(std::filesystem::path path) : path_(std::move(path)) {}
  FileLock(const FileLock&) = delete;
  FileLock& operator=(const FileLock&) = delete;
  ~FileLock() { Release(); }

  // False if someone else holds it. Creates the file, but not its folder.
  absl::StatusOr<bool> TryAcquire();

 private:
  void Release();

  std::filesystem::path path_;
  int fd_ = -1;
};

}  // namespace kvrelay
