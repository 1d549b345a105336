#pragma once

#include <absl/status/status.h>

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

#include "common/kv/tiers/stored_page.h"

namespace kvrelay {

// The prefix cache's tier on disk: a folder with a file for each page, named by its digest.
//
// Any number of processes may share a folder. They keep its total size in one file, under a lock,
// and whoever finds it full deletes the least recently used pages. A page's time of use is its
// modification time. Files with other names are never touched.
//
// Nothing is synced, because the reader verifies each page. Thread-safe.
class PageFolder {
 public:
  PageFolder(std::filesystem::path path, int64_t max_bytes);

  // Creates the folder if it is missing, and checks that it can be written.
  absl::Status Prepare() const;

  bool Contains(const PageDigest& digest) const;
  // Has the system start to read a page that will soon be asked for.
  void Prefetch(const PageDigest& digest) const;
  // Fills all of `page`. Fails with NOT_FOUND if the file is missing, which another worker's sweep
  // may cause at any time, and with DATA_LOSS if it is unreadable or of another size.
  absl::Status Read(const PageDigest& digest, std::span<char> page) const;
  void Remove(const PageDigest& digest) const;

  // Marks a page as used at `time`. Returns false if it is not there.
  bool Touch(const PageDigest& digest, std::filesystem::file_time_type time) const;
  absl::Status Write(const PageDigest& digest, std::string_view page,
                     std::filesystem::file_time_type time) const;
  // How many pages of this size the folder holds at least, once it has filled.
  int64_t NumPagesKept(int64_t page_bytes) const;

 private:
  std::filesystem::path PathOf(const PageDigest& digest) const;
  absl::Status MakeRoom(int size_file, int64_t size_bytes) const;
  int64_t Sweep(int64_t target_bytes) const;

  const std::filesystem::path path_;
  const int64_t max_bytes_;
};

}  // namespace kvrelay
