#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>

#include <cstddef>
#include <filesystem>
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

  // Fills `bytes` from the file `name` or, if that is missing or damaged, by calling `make`.
  // The name must cover all that the bytes depend on. If `make` fails, nothing is kept.
  absl::Status Get(const std::string& name, std::span<std::byte> bytes,
                   absl::FunctionRef<absl::Status()> make);

 private:
  bool Read(const std::string& name, std::span<std::byte> bytes) const;
  void Write(const std::string& name, std::span<const std::byte> bytes);

  const std::filesystem::path folder_;
  bool is_writable_ = true;
};

// $XDG_CACHE_HOME/kvrelay/weights, or the same under ~/.cache.
std::filesystem::path DefaultWeightCacheFolder();

}  // namespace kvrelay
