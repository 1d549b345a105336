// The handlers of ExportSessions and ImportSessions. Each blocks until its call is done.
#pragma once

#include <absl/status/statusor.h>

#include <vector>

#include "common/server/blocking_call.h"
#include "decode_service/serving/session_api.h"
#include "kvrelay/v1/session.pb.h"

namespace kvrelay {

using ExportReactor = grpc::ServerWriteReactor<v1::ExportSessionsResponse>;
using ExportCall =
    BlockingCall<ExportReactor, v1::ExportSessionsRequest, v1::ExportSessionsResponse>;
using ImportReactor = grpc::ServerReadReactor<v1::ImportSessionsRequest>;
using ImportCall =
    BlockingCall<ImportReactor, v1::ImportSessionsRequest, v1::ImportSessionsResponse>;

absl::Status ServeExport(const SessionApi& sessions, const v1::ExportSessionsRequest& request,
                         ExportCall& call, Duration stall_timeout);

absl::StatusOr<std::vector<SessionPtr>> ServeImport(const SessionApi& sessions, ImportCall& call,
                                                    Duration stall_timeout);

}  // namespace kvrelay
