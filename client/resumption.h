// Retrying and resuming calls whose worker has gone, for the client and for kvrelay-load.
#pragma once

#include <grpcpp/client_context.h>

#include <chrono>
#include <optional>

#include "kvrelay/v1/inference.pb.h"

namespace kvrelay {

// Whether a failed call might succeed on another worker, or on this one later. The caller must not
// have cancelled it. A refusal for overload is retried only if the call is a retry already.
bool IsWorthRetrying(const grpc::Status& status, const grpc::ClientContext& context, bool is_retry);

// Decides when to retry a call: at once, then after longer and longer pauses, until the call has
// made no progress for `timeout` or has reached its deadline.
class RetrySchedule {
 public:
  using WallTime = std::chrono::system_clock::time_point;

  RetrySchedule(std::chrono::milliseconds timeout, WallTime deadline)
      : timeout_(timeout), deadline_(deadline) {}

  WallTime deadline() const { return deadline_; }
  void NoteProgress() { give_up_.reset(); }
  // Returns when to retry after a failure at `now`, or nullopt if it is time to give up.
  std::optional<WallTime> NextTry(WallTime now);

 private:
  std::chrono::milliseconds timeout_;
  WallTime deadline_;
  std::optional<WallTime> give_up_;  // Set from a failure until the next progress.
  std::chrono::milliseconds pause_{};
};

// Follows the pieces of a stream, and keeps the request that would continue it on another worker.
class Resumption {
 public:
  explicit Resumption(v1::GenerateRequest request) : request_(std::move(request)) {}

  void Add(const v1::GenerateStreamResponse& piece);
  const v1::GenerateRequest& request() const { return request_; }

 private:
  v1::GenerateRequest request_;
};

}  // namespace kvrelay
