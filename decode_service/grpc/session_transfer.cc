#include "decode_service/grpc/session_transfer.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "common/net/convert.h"
#include "common/net/grpc_setup.h"
#include "common/net/state_proto.h"
#include "decode_service/grpc/session_proto.h"
#include "decode_service/sessions/session_export.h"
#include "decode_service/sessions/session_import.h"

namespace kvrelay {
namespace {

// A call holds a thread and a spool, so its caller must keep it moving: at this rate, or no more
// than the stall timeout behind it.
constexpr double kMinBytesPerSecond = 64 << 10;
// The buffers on the way to a slow reader take megabytes at once, and then nothing for a long time.
// So an export keeps the time that it has gained on up to this many bytes.
constexpr int64_t kMaxBufferedBytes = 4 << 20;

// Progress shows only in whole messages, so each gets the time that it takes at the lowest rate.
class Pace {
 public:
  explicit Pace(Duration stall_timeout, int64_t max_buffered_bytes = 0)
      : stall_timeout_(stall_timeout),
        max_slack_(stall_timeout + TimeFor(max_buffered_bytes)),
        slack_(stall_timeout) {}

  absl::Status Write(ExportCall& call, const v1::ExportSessionsResponse& message) {
    const TimePoint start = Clock::now();
    const int64_t size_bytes = message.ByteSizeLong();
    // A write may have to wait until the caller has read the message before it.
    const int64_t ahead_bytes = std::exchange(last_written_bytes_, size_bytes);
    KVRELAY_RETURN_IF_ERROR(call.Write(message, slack_ + TimeFor(ahead_bytes + size_bytes)));
    return Account(start, std::max(ahead_bytes, size_bytes));
  }

  // As ImportCall::Read(), for a message of up to `max_bytes`.
  absl::StatusOr<bool> Read(ImportCall& call, v1::ImportSessionsRequest& message,
                            int64_t max_bytes) {
    const TimePoint start = Clock::now();
    KVRELAY_ASSIGN_OR_RETURN(
        const bool has_more,
        call.Read(message, slack_ + TimeFor(std::clamp<int64_t>(max_bytes, 0, kMaxMessageBytes))));
    if (has_more) KVRELAY_RETURN_IF_ERROR(Account(start, message.ByteSizeLong()));
    return has_more;
  }

 private:
  static Duration TimeFor(int64_t size_bytes) {
    return FromSeconds(size_bytes / kMinBytesPerSecond);
  }

  absl::Status Account(TimePoint start, int64_t size_bytes) {
    slack_ = std::min(max_slack_, slack_ + TimeFor(size_bytes) - (Clock::now() - start));
    if (slack_ >= Duration()) return absl::OkStatus();
    return Error(absl::StatusCode::kDeadlineExceeded, "the call has fallen more than ",
                 ToSeconds(stall_timeout_), " s (--stall-timeout) behind 64 KiB a second");
  }

  const Duration stall_timeout_;
  const Duration max_slack_;
  Duration slack_;
  int64_t last_written_bytes_ = 0;
};

absl::StatusOr<std::vector<SessionPtr>> Import(Sessions& sessions, SessionFleet& fleet,
                                               ImportCall& call, Duration stall_timeout) {
  const std::stop_token cancel = call.cancelled();
  Pace pace(stall_timeout);
  v1::ImportSessionsRequest message;
  KVRELAY_RETURN_IF_ERROR(pace.Read(call, message, kMaxMessageBytes).status());
  if (!message.has_open()) return InvalidArgument("an import must begin with `open`");
  const v1::ImportOpen& open = message.open();
  KVRELAY_ASSIGN_OR_RETURN(StateManifest manifest, FromProto(open.manifest()));
  const Caller& caller = call.caller();
  ImportTarget target{{open.names().begin(), open.names().end()},
                      open.session_id(),
                      open.trust_geometry(),
                      TtlOf(open),
                      caller.tenant,
                      open.replace(),
                      caller.idempotency_key,
                      {.granted_priority = caller.granted_priority}};
  const bool creates = target.session_id.empty();
  Creation creation{caller.tenant, target.names};
  if (creates) {
    const size_t names_hash = std::hash<std::string>()(absl::StrJoin(target.names, "\n"));
    target.retry_key = creation.key = CreationKey(caller, Cat("import ", names_hash));
    creation.names.resize(manifest.sequences.size());
    absl::StatusOr<std::vector<SessionPtr>> made = fleet.FindMade(creation, cancel);
    if (!made.ok() || !made->empty()) return made;
  }

  const KvGeometry geometry = manifest.geometry;
  int64_t bytes_left = int64_t{manifest.num_pages} * geometry.PageBytes();
  KVRELAY_ASSIGN_OR_RETURN(const std::unique_ptr<SessionImport> import,
                           SessionImport::Begin(sessions, std::move(manifest), target, cancel));
  while (true) {
    KVRELAY_ASSIGN_OR_RETURN(const bool has_more, pace.Read(call, message, bytes_left));
    if (!has_more) break;
    const v1::KvChunk& chunk = message.chunk();
    KVRELAY_RETURN_IF_ERROR(VerifyChunk(chunk, geometry.num_heads));
    KVRELAY_RETURN_IF_ERROR(
        import->Write(chunk.layer(), chunk.first_position(), chunk.num_tokens(), chunk.payload()));
    bytes_left -= std::ssize(chunk.payload());
  }
  KVRELAY_RETURN_IF_ERROR(import->LoadKv(cancel));
  const auto commit = [&] { return import->Commit(cancel); };
  return creates ? fleet.Create(creation, commit, cancel) : commit();
}

}  // namespace

absl::Status ServeExport(Sessions& sessions, const v1::ExportSessionsRequest& request,
                         ExportCall& call, Duration stall_timeout) {
  ExportFormat format{request.dense()};
  if (request.page_size() != 0) format.page_size = request.page_size();
  if (request.dtype() != v1::D_TYPE_UNSPECIFIED) {
    KVRELAY_ASSIGN_OR_RETURN(format.dtype, FromProto(request.dtype()));
  }
  KVRELAY_ASSIGN_OR_RETURN(
      const SessionExport source,
      SessionExport::Begin(sessions, {request.session_ids().begin(), request.session_ids().end()},
                           format, call.caller().tenant, call.cancelled()));
  v1::ExportSessionsResponse message;
  *message.mutable_manifest() = ToProto(source.manifest());
  // An import's first message must hold it too, beside the names.
  if (message.ByteSizeLong() > kMaxMessageBytes - (1 << 20)) {
    return InvalidArgument("these sessions' tokens and messages are too many for one export");
  }
  Pace pace(stall_timeout, kMaxBufferedBytes);
  const auto send = [&] { return pace.Write(call, message); };
  KVRELAY_RETURN_IF_ERROR(send());
  return source.Read(AsChunks(message, sessions.engine().geometry().num_heads, send),
                     call.cancelled(), {.granted_priority = call.caller().granted_priority});
}

absl::Status ServeImport(Sessions& sessions, SessionFleet& fleet, ImportCall& call,
                         v1::ImportSessionsResponse& response, Duration stall_timeout) {
  KVRELAY_ASSIGN_OR_RETURN(const std::vector<SessionPtr> imported,
                           Import(sessions, fleet, call, stall_timeout));
  *response.mutable_sessions() = Describe(sessions, imported).sessions();
  return absl::OkStatus();
}

}  // namespace kvrelay
