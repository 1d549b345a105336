#include "decode_service/grpc/session_transfer.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "common/net/convert.h"
#include "common/net/grpc_setup.h"
#include "common/net/state_proto.h"
#include "decode_service/grpc/session_calls.h"
#include "decode_service/migration/session_messages.h"

namespace kvrelay {
namespace {

// A call holds a thread and a spool, so its caller must keep it moving: at this rate, or no more
// than the stall timeout behind it.
constexpr double kMinBytesPerSecond = 64 << 10;
// The buffers on the way to a slow reader take megabytes at once, and then nothing for a long time.
// So an export keeps the time that it has gained on up to this many bytes.
constexpr int64_t kMaxBufferedBytes = 4 << 20;

// Holds a transfer to the lowest rate. Progress shows only in whole messages, so each message gets
// the time that it takes at that rate.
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

}  // namespace

absl::Status ServeExport(const SessionApi& sessions, const v1::ExportSessionsRequest& request,
                         ExportCall& call, Duration stall_timeout) {
  KVRELAY_ASSIGN_OR_RETURN(const ExportFormat format, ExportFormatOf(request));
  Pace pace(stall_timeout, kMaxBufferedBytes);
  v1::ExportSessionsResponse message;
  KvGeometry geometry;
  const auto send = [&] { return pace.Write(call, message); };
  const auto send_manifest = [&](const StateManifest& manifest) {
    geometry = manifest.geometry;
    *message.mutable_manifest() = ToProto(manifest);
    // An import's first message must hold the manifest too, beside the names.
    if (message.ByteSizeLong() > kMaxMessageBytes - (1 << 20)) {
      return InvalidArgument("these sessions' tokens and messages are too many for one export");
    }
    return send();
  };
  const auto send_block = [&](int layer, SlotRange slots, std::string& block) {
    return AsChunks(message, ChunkHeads(geometry.ShapeOf(layer)), send)(layer, slots, block);
  };
  return sessions.Export(call.caller(),
                         {request.session_ids().begin(), request.session_ids().end()}, format,
                         send_manifest, send_block, call.cancelled());
}

absl::StatusOr<std::vector<SessionPtr>> ServeImport(const SessionApi& sessions, ImportCall& call,
                                                    Duration stall_timeout) {
  Pace pace(stall_timeout);
  v1::ImportSessionsRequest message;
  KVRELAY_RETURN_IF_ERROR(pace.Read(call, message, kMaxMessageBytes).status());
  if (!message.has_open()) return InvalidArgument("an import must begin with `open`");
  const v1::ImportOpen& open = message.open();
  KVRELAY_ASSIGN_OR_RETURN(StateManifest manifest, FromProto(open.manifest()));
  ImportTarget target = ImportTargetOf(open);

  const KvGeometry geometry = manifest.geometry;
  int64_t bytes_left = KvBytesOf(manifest);
  const auto write_blocks = [&](SessionImport& import) -> absl::Status {
    while (true) {
      KVRELAY_ASSIGN_OR_RETURN(const bool has_more, pace.Read(call, message, bytes_left));
      if (!has_more) return absl::OkStatus();
      const v1::KvChunk& chunk = message.chunk();
      KVRELAY_RETURN_IF_ERROR(VerifyChunk(chunk, geometry));
      KVRELAY_RETURN_IF_ERROR(
          import.Write(chunk.layer(), chunk.first_position(), chunk.num_tokens(), chunk.payload()));
      bytes_left -= std::ssize(chunk.payload());
    }
  };
  return sessions.Import(call.caller(), std::move(manifest), std::move(target), write_blocks,
                         call.cancelled());
}

}  // namespace kvrelay
