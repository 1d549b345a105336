// What a caller needs in order to go on when its worker has gone.
#pragma once

#include <grpcpp/client_context.h>

#include <chrono>
#include <optional>

#include "kvrelay/v1/inference.pb.h"

namespace kvrelay {

// Whether another worker, or this one later, may do what a call failed to. The caller must not have
// cancelled it. A refusal for overload is passed on at once, unless the call `is_retry`.
bool IsWorthRetrying(const grpc::Status& status, const grpc::ClientContext& context, bool is_retry);

// When a call that keeps failing is tried again: at once, then after longer and longer pauses,
// until it has made no progress for `timeout` or has reached its deadline.
class RetrySchedule {
 public:
  using WallTime = std::chrono::system_clock::time_point;

  RetrySchedule(std::chrono::milliseconds timeout, WallTime deadline)
      : timeout_(timeout), deadline_(deadline) {}

  WallTime deadline() const { return deadline_; }
  void NoteProgress() { give_up_.reset(); }
  // After a failure at `now`. Nothing if it is time to give up.
  std::optional<WallTime> NextTry(WallTime now);

 private:
  std::chrono::milliseconds timeout_;
  WallTime deadline_;
  std::optional<WallTime> give_up_;  // set from a failure until there is progress
  std::chrono::milliseconds pause_{};
};

// Follows a stream, and has the request that would continue it.
class Resumption {
 public:
  explicit Resumption(v1::GenerateRequest request) : request_(std::move(request)) {}

  void Add(const v1::GenerateStreamResponse& piece);
  const v1::GenerateRequest& request() const { return request_; }

 private:
  v1::GenerateRequest request_;
};

}  // namespace kvrelay
