// The handlers of ExportSessions and ImportSessions. Each blocks until its call is done.
#pragma once

#include <absl/status/status.h>

#include "common/server/blocking_call.h"
#include "decode_service/migration/session_fleet.h"
#include "kvrelay/v1/session.pb.h"

namespace kvrelay {

using ExportReactor = grpc::ServerWriteReactor<v1::ExportSessionsResponse>;
using ExportCall =
    BlockingCall<ExportReactor, v1::ExportSessionsRequest, v1::ExportSessionsResponse>;
using ImportReactor = grpc::ServerReadReactor<v1::ImportSessionsRequest>;
using ImportCall =
    BlockingCall<ImportReactor, v1::ImportSessionsRequest, v1::ImportSessionsResponse>;

absl::Status ServeExport(Sessions& sessions, const v1::ExportSessionsRequest& request,
                         ExportCall& call, Duration stall_timeout);

absl::Status ServeImport(Sessions& sessions, SessionFleet& fleet, ImportCall& call,
                         v1::ImportSessionsResponse& response, Duration stall_timeout);

}  // namespace kvrelay
