#pragma once

#include <cstdint>
#include <string>

namespace kvrelay {

// Where the prefix cache keeps pages apart from the pool. By default, nowhere.
struct TierOptions {
  int64_t memory_bytes = 0;
  std::string folder;
  int64_t folder_bytes = int64_t{10} << 30;

  bool has_any() const { return memory_bytes > 0 || !folder.empty(); }
};

// Each counts pages.
struct TierStats {
  int64_t num_in_memory = 0;
  int64_t num_loaded_from_memory = 0;
  int64_t num_loaded_from_disk = 0;
  int64_t num_written = 0;
  int64_t num_dropped = 0;  // Not written, because the disk was too slow or failed.
  int64_t num_damaged = 0;
};

}  // namespace kvrelay
