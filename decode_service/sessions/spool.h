#pragma once

#include <absl/status/status.h>

#include <atomic>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "common/format/positions.h"

namespace kvrelay {

class StateDir;

// Where a worker's spools are: in its state directory or, without one, in bounded memory.
struct SpoolSpace {
  StateDir* const dir;
  const int64_t max_memory_bytes;
  std::atomic<int64_t> memory_bytes = 0;
};

// Blocks of KV that wait outside the pool while an import or an export goes at its caller's speed,
// so that a slow caller holds no pages. Nothing of it outlives the object, even after a crash.
// Not thread-safe.
class Spool {
 public:
  struct Block {
    int layer;
    SlotRange slots;
    int64_t offset;  // The offset in the file, or the index of the copy in memory.
    int64_t size_bytes;
  };

  explicit Spool(SpoolSpace& space) : space_(space) {}
  Spool(const Spool&) = delete;
  Spool& operator=(const Spool&) = delete;
  ~Spool();

  // RESOURCE_EXHAUSTED if the space is full.
  absl::Status Add(int layer, SlotRange slots, std::string_view bytes);

  // In the order in which they were added.
  const std::vector<Block>& blocks() const { return blocks_; }
  absl::Status Read(const Block& block, std::string& bytes) const;

 private:
  absl::Status KeepInMemory(std::string_view bytes);
  absl::Status AppendToFile(std::string_view bytes);

  SpoolSpace& space_;
  std::vector<Block> blocks_;
  int64_t size_bytes_ = 0;
  std::vector<std::string> copies_;
  int fd_ = -1;
};

}  // namespace kvrelay
