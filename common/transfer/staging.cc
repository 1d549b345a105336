#include "common/transfer/staging.h"

#include <condition_variable>
#include <mutex>
#include <vector>

#include "common/base/check.h"
#include "common/base/refusals.h"

namespace kvrelay {

struct StagingRing::Shared {
  std::mutex mutex;
  std::condition_variable_any returned;
  // Null until first used. The buffer returned last is reused first, while it is still in cache.
  std::vector<std::shared_ptr<char>> free;

  void Return(std::shared_ptr<char> buffer) {
    const std::lock_guard lock(mutex);
    free.push_back(std::move(buffer));
    returned.notify_one();
  }
};

StagingRing::StagingRing(int num_buffers, int64_t buffer_bytes, const KvStore* store)
    : buffer_bytes_(buffer_bytes), store_(store), shared_(std::make_shared<Shared>()) {
  shared_->free.resize(num_buffers);
}

absl::StatusOr<Staged> StagingRing::Take(int64_t size_bytes, TimePoint deadline,
                                         const std::stop_token& stop) {
  KVRELAY_CHECK(size_bytes <= buffer_bytes_);
  std::unique_lock lock(shared_->mutex);
  if (!shared_->returned.wait_until(lock, stop, deadline, [&] { return !shared_->free.empty(); })) {
    return stop.stop_requested() ? CallerCancelled()
                                 : absl::DeadlineExceededError("the peer did not read in time");
  }
  std::shared_ptr<char> buffer = std::move(shared_->free.back());
  shared_->free.pop_back();
  lock.unlock();

  if (!buffer && store_) buffer = store_->LendStaging(buffer_bytes_);
  if (!buffer) buffer = {new char[buffer_bytes_], std::default_delete<char[]>()};
  return Staged{{buffer.get(),
                 [shared = shared_, buffer](char*) mutable { shared->Return(std::move(buffer)); }},
                size_bytes};
}

}  // namespace kvrelay
