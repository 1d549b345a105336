#include "client/resumption.h"

#include <algorithm>

#include "common/net/grpc_setup.h"

namespace kvrelay {

bool IsWorthRetrying(const grpc::Status& status, const grpc::ClientContext& context,
                     bool is_retry) {
  switch (status.error_code()) {
    case grpc::UNAVAILABLE:
    case grpc::CANCELLED:  // A connection that closes gives any of these three.
    case grpc::UNKNOWN:
      return true;
    case grpc::RESOURCE_EXHAUSTED:
      return is_retry && context.GetServerTrailingMetadata().contains(kRetryTrailer);
    default:
      return false;
  }
}

std::optional<RetrySchedule::WallTime> RetrySchedule::NextTry(WallTime now) {
  constexpr std::chrono::milliseconds kStep(10), kMaxPause(400);
  if (!give_up_) {
    give_up_ = std::min(deadline_, now + timeout_);
    pause_ = {};
  }
  const WallTime next = now + pause_;
  pause_ = std::min(2 * pause_ + kStep, kMaxPause);
  return next < *give_up_ ? std::optional(next) : std::nullopt;
}

void Resumption::Add(const v1::GenerateStreamResponse& piece) {
  request_.set_request_id(piece.request_id());
  request_.mutable_sampling()->set_seed(piece.seed());
  if (!request_.session_id().empty()) request_.set_session_revision(piece.session_revision());
  while (request_.resume_size() < std::max(1, request_.n())) request_.add_resume();
  for (const v1::Choice& gain : piece.choices()) {
    if (gain.index() < 0 || gain.index() >= request_.resume_size()) continue;
    v1::ResumedChoice& choice = *request_.mutable_resume(gain.index());
    choice.mutable_token_ids()->MergeFrom(gain.token_ids());
    if (gain.finish_reason() != v1::FINISH_REASON_UNSPECIFIED) choice.set_finished(true);
  }
}

}  // namespace kvrelay
