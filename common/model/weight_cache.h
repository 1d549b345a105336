#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <string>

namespace kvrelay {

// Keeps quantised matrices on disk, a file each, so that a later start need not quantise again.
// A file is its bytes and then their checksum, and appears by renaming, so workers may share the
// folder. A failure of the cache costs only time: the caller always gets the right bytes.
class WeightCache {
 public:
  // With an empty path, nothing is kept.
  explicit WeightCache(std::filesystem::path folder) : folder_(std::move(folder)) {}

  const std::filesystem::path& folder() const { return folder_; }

  // Fills `bytes` from the file `name` or, if that is missing or damaged, by calling `make`.
  // The name must cover all that the bytes depend on. If `make` fails, nothing is kept.
  absl::Status Get(const std::string& name, std::span<std::byte> bytes,
                   absl::FunctionRef<absl::Status()> make);

  // Whether there is a file `name`, sound or not.
  bool Has(const std::string& name) const;

  // Fills `bytes` from the file `name`, or returns false. A damaged file is removed.
  bool Read(const std::string& name, std::span<std::byte> bytes) const;

  // Waits until no other process or thread holds the lock `name`, and returns what holds it. This
  // only saves repeated work, so the result is null if the folder cannot be locked.
  std::shared_ptr<void> Lock(const std::string& name) const;

 private:
  void Write(const std::string& name, std::span<const std::byte> bytes);

  const std::filesystem::path folder_;
  bool is_writable_ = true;
};

// $XDG_CACHE_HOME/kvrelay/weights, or the same under ~/.cache.
std::filesystem::path DefaultWeightCacheFolder();

}  // namespace kvrelay
