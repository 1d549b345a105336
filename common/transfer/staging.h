#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <memory>
#include <span>
#include <stop_token>

#include "common/base/clock.h"
#include "kernels/kv_store.h"

namespace kvrelay {

// Bytes in one of a StagingRing's buffers. The buffer returns to its ring when the last copy of
// this is gone, which may be on any thread, and after the ring itself has gone.
struct Staged {
  std::shared_ptr<char> data;
  int64_t size_bytes = 0;

  std::span<const char> bytes() const { return {data.get(), static_cast<size_t>(size_bytes)}; }
};

// A fixed number of equal buffers in host memory, each allocated when it is first needed.
// Thread-safe.
class StagingRing {
 public:
  // The buffers are the pinned ones of `store` while it has any, and otherwise ordinary memory.
  StagingRing(int num_buffers, int64_t buffer_bytes, const KvStore* store = nullptr);

  // The first `size_bytes` of a buffer that nobody holds, with unspecified contents. Waits for one
  // until `deadline`, or until `stop` fires.
  absl::StatusOr<Staged> Take(int64_t size_bytes, TimePoint deadline, const std::stop_token& stop);

 private:
  struct Shared;

  const int64_t buffer_bytes_;
  const KvStore* const store_;
  const std::shared_ptr<Shared> shared_;
};

}  // namespace kvrelay
