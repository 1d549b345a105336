#pragma once

#include <absl/status/status.h>

#include <cstdint>
#include <filesystem>
#include <string_view>
#include <vector>

namespace kvrelay::hub {

// A download in progress, kept beside its blob until it is whole. No two downloads ever write one
// file, because on some shared file systems flock(2) succeeds for everyone. An unfinished file
// stays on disk for a later run. Not thread-safe.
class PartialBlob {
 public:
  explicit PartialBlob(const std::filesystem::path& blob);
  PartialBlob(const PartialBlob&) = delete;
  PartialBlob& operator=(const PartialBlob&) = delete;
  ~PartialBlob();

  const std::filesystem::path& path() const { return path_; }
  int64_t size_bytes() const { return size_bytes_; }

  // Starts the file as a copy of the longest other download of at most `max_bytes`, or else empty.
  // It copies rather than takes over, because the other download's writer may still be running.
  absl::Status Open(int64_t max_bytes);

  // Discards what has been downloaded.
  absl::Status Clear();
  absl::Status Append(std::string_view bytes);

  // Renames the file to the blob, and deletes the blob's other downloads.
  absl::Status Publish();

 private:
  // Lists the blob's other downloads: kvrelay's, and a leftover of huggingface_hub's.
  std::vector<std::filesystem::path> ListOthers() const;
  absl::Status Failure() const;

  const std::filesystem::path blob_;
  const std::filesystem::path path_;
  int fd_ = -1;
  int64_t size_bytes_ = 0;
};

}  // namespace kvrelay::hub
