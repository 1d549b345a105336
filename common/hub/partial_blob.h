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

  // Starts as a copy of the longest other download of at most `max_bytes`, or else empty. It is a
  // copy because nothing tells for sure that the other's writer has ended.
  absl::Status Open(int64_t max_bytes);

  // Starts again from nothing.
  absl::Status Clear();
  absl::Status Append(std::string_view bytes);

  // Makes this the blob, and deletes the other downloads of it.
  absl::Status Publish();

 private:
  // Ours and those of earlier runs, but none that huggingface_hub may be writing.
  std::vector<std::filesystem::path> ListOthers() const;
  absl::Status Failure() const;

  const std::filesystem::path blob_;
  const std::filesystem::path path_;
  int fd_ = -1;
  int64_t size_bytes_ = 0;
};

}  // namespace kvrelay::hub
