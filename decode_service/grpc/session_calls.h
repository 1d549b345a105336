// The operations on sessions, in the messages of session.proto. gRPC carries those as they are, and
// HTTP as JSON.
#pragma once

#include <absl/status/statusor.h>

#include <span>
#include <stop_token>

#include "decode_service/serving/session_api.h"
#include "kvrelay/v1/session.pb.h"

namespace kvrelay {

class SessionFleet;

// The calls that have one request and one response. Thread-safe; calls block.
class SessionCalls {
 public:
  using Cancel = std::stop_token;

  // The arguments must outlive this. It uses `sessions` and `fleet` only to describe sessions, in
  // the messages in which peers describe theirs.
  SessionCalls(const SessionApi& api, const Sessions& sessions, const SessionFleet& fleet)
      : api_(api), sessions_(sessions), fleet_(fleet) {}

  absl::Status Handle(const v1::CreateSessionRequest& request, v1::CreateSessionResponse& response,
                      const Caller& caller, const Cancel& cancel) const;
  absl::Status Handle(const v1::GetSessionRequest& request, v1::GetSessionResponse& response,
                      const Caller& caller, const Cancel& cancel) const;
  absl::Status Handle(const v1::ListSessionsRequest& request, v1::ListSessionsResponse& response,
                      const Caller& caller, const Cancel& cancel) const;
  absl::Status Handle(const v1::AppendToSessionRequest& request,
                      v1::AppendToSessionResponse& response, const Caller& caller,
                      const Cancel& cancel) const;
  absl::Status Handle(const v1::ForkSessionRequest& request, v1::ForkSessionResponse& response,
                      const Caller& caller, const Cancel& cancel) const;
  absl::Status Handle(const v1::EditSessionRequest& request, v1::EditSessionResponse& response,
                      const Caller& caller, const Cancel& cancel) const;
  absl::Status Handle(const v1::DeleteSessionRequest& request, v1::DeleteSessionResponse& response,
                      const Caller& caller, const Cancel& cancel) const;

  v1::ImportSessionsResponse DescribeImport(std::span<const SessionPtr> imported) const;

 private:
  const SessionApi& api_;
  const Sessions& sessions_;
  const SessionFleet& fleet_;
};

absl::StatusOr<ExportFormat> ExportFormatOf(const v1::ExportSessionsRequest& request);
ImportTarget ImportTargetOf(const v1::ImportOpen& open);

}  // namespace kvrelay
