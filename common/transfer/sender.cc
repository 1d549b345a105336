#include "common/transfer/sender.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "common/base/status.h"
#include "common/engine/kv_export.h"
#include "common/engine/validate.h"
#include "common/net/convert.h"
#include "common/transfer/nccl/nccl_chunks.h"
#include "common/transfer/protocol.h"

namespace kvrelay {
namespace {

constexpr int kDefaultHeartbeatMillis = 1000;
constexpr int kMinHeartbeatMillis = 10;

absl::Status CheckOpen(const v1::PrefillOpen& open) {
  if (open.protocol_version() < kProtocolVersion) {
    return Error(absl::StatusCode::kFailedPrecondition,
                 "a hand-off must start with `open` and a protocol_version of at least ",
                 kProtocolVersion, ", not ", open.protocol_version());
  }
  KVRELAY_RETURN_IF_ERROR(ValidateRequestId(open.request_id()));
  if (open.first_position() < 0 || open.first_position() > open.tokens_size()) {
    return InvalidArgument("first_position must be from 0 to ", open.tokens_size(), ", not ",
                           open.first_position());
  }
  return absl::OkStatus();
}

absl::StatusOr<ExportRequest> RequestOf(const v1::PrefillOpen& open) {
  const int num_tokens = open.tokens_size(), first = open.first_position();
  ExportRequest request{{open.tokens().begin(), open.tokens().end()}};
  request.tenant = open.tenant();
  request.request_id = open.request_id();
  request.urgency = {.priority = open.priority(), .granted_priority = open.granted_priority()};
  if (open.history_dtype() != v1::D_TYPE_UNSPECIFIED) request.num_offered_tokens = first;
  if (!open.has_departure()) return request;

  const v1::PrefillDeparture& departure = open.departure();
  const int num_derived = request.provenance.num_derived = departure.derived_tokens();
  if (num_derived < first - request.num_offered_tokens || num_derived > num_tokens) {
    return InvalidArgument("departure.derived_tokens is ", num_derived, " of ", num_tokens,
                           "; the KV from there to first_position must be offered");
  }
  const std::vector<Positions::Run> runs = FromProto(departure.positions());
  KVRELAY_ASSIGN_OR_RETURN(request.provenance.positions, Positions::FromRuns(runs, kMaxPosition));
  request.provenance.positions.Truncate(num_tokens);
  int num_placed = 0;
  for (const Positions::Run& run : runs) num_placed += run.count;
  if (num_placed != num_tokens) {
    return InvalidArgument("departure.positions covers ", num_placed, " of ", num_tokens,
                           " tokens");
  }
  Embeddings embeddings{.values = {departure.embeddings().begin(), departure.embeddings().end()}};
  for (int i = first; i < num_tokens; ++i) {
    if (open.tokens(i) == kNoToken) embeddings.indices.push_back(i);
  }
  request.embeddings = std::make_shared<Embeddings>(std::move(embeddings));
  return request;
}

// One hand-off, from the prefill worker's side.
class Sender {
 public:
  Sender(Engine& engine, SendingTransport& transport, const SenderOptions& options,
         const std::stop_token& hung_up, SendResult& result)
      : engine_(engine),
        transport_(transport),
        options_(options),
        hung_up_(hung_up),
        result_(result) {}

  absl::Status Run() {
    v1::PrefillRequest request;
    KVRELAY_RETURN_IF_ERROR(transport_.Receive(request, Deadline()));
    const v1::PrefillOpen& open = request.open();
    KVRELAY_RETURN_IF_ERROR(CheckOpen(open));
    result_.request_id = open.request_id();
    KVRELAY_RETURN_IF_ERROR(Configure(open));
    KVRELAY_ASSIGN_OR_RETURN(ExportRequest wanted, RequestOf(open));
    KVRELAY_RETURN_IF_ERROR(AgreeOnModel(open, wanted.provenance));
    const Provenance provenance = wanted.provenance;
    if (open.first_position() == open.tokens_size()) {  // nothing to send, so nothing to compute
      KVRELAY_RETURN_IF_ERROR(SendPreamble(AsSpan(open.tokens()), provenance));
      return SendEnd({});
    }

    KVRELAY_ASSIGN_OR_RETURN(const std::unique_ptr<KvExport> source,
                             KvExport::Start(engine_, std::move(wanted)));
    const std::stop_callback cancel(hung_up_, [&] { source->Cancel(); });
    KVRELAY_RETURN_IF_ERROR(SendPreamble(AsSpan(open.tokens()), provenance));
    return SendChunks(*source);
  }

 private:
  // Checks the caller's fingerprint, which also says which LongRoPE factors it wants.
  absl::Status AgreeOnModel(const v1::PrefillOpen& open, Provenance& provenance) {
    const ModelInfo& model = engine_.model_info();
    std::optional<Fingerprint> theirs;
    if (open.has_fingerprint()) theirs = FromProto(open.fingerprint());
    const int end = provenance.positions.At(open.tokens_size());
    const std::optional<std::vector<bool>> factors = FactorsOfKv(model, theirs, {&end, 1});
    provenance.has_long_factors = factors ? factors->front() : end > model.original_context();
    const Fingerprint ours = FingerprintOfKv(model, {provenance.has_long_factors});
    if (!factors) return CheckFingerprints(ours, *theirs);
    fingerprint_ = theirs.value_or(ours);
    return absl::OkStatus();
  }

  absl::Status Configure(const v1::PrefillOpen& open) {
    const KvGeometry& geometry = engine_.geometry();
    wire_dtype_ = geometry.dtype;
    if (open.dtype() != v1::D_TYPE_UNSPECIFIED) {
      // The caller has no use for more precision than this.
      KVRELAY_ASSIGN_OR_RETURN(const DType theirs, FromProto(open.dtype()));
      wire_dtype_ = Smaller(geometry, wire_dtype_, theirs);
    }
    if (open.history_dtype() != v1::D_TYPE_UNSPECIFIED) {
      KVRELAY_ASSIGN_OR_RETURN(history_dtype_, FromProto(open.history_dtype()));
    }
    const int64_t slot_bytes = geometry.SlotBytes(wire_dtype_);
    max_chunk_tokens_ = std::max<int64_t>(1, options_.chunk_bytes / slot_bytes);
    heartbeat_ = std::chrono::milliseconds(
        open.heartbeat_ms() == 0 ? kDefaultHeartbeatMillis
                                 : std::max(open.heartbeat_ms(), kMinHeartbeatMillis));
    cursors_.assign(geometry.num_layers, open.first_position());
    channel_ = OpenChannel(open.link_end(), max_chunk_tokens_ * slot_bytes);
    return absl::OkStatus();
  }

  std::unique_ptr<ChunkSender> OpenChannel(const v1::LinkEnd& peer, int64_t max_chunk_bytes) {
    const ChunkSenderOptions options{wire_dtype_, max_chunk_bytes, options_.stall_timeout,
                                     hung_up_};
    if (!options_.communicators || !options_.communicators->Suits(peer)) {
      return CreateStreamSender(transport_, options);
    }
    // No heartbeat is sent during an NCCL transfer, and the caller gives up after missing a few.
    const Duration timeout = std::min(options_.stall_timeout, 2 * heartbeat_);
    return CreateNcclSender(*options_.communicators, peer.worker_id(), transport_, options,
                            timeout);
  }

  absl::Status SendPreamble(std::span<const Token> tokens, const Provenance& provenance) {
    v1::PrefillHello& hello = *message_.mutable_hello();
    hello.set_protocol_version(kProtocolVersion);
    hello.set_boot_id(options_.boot_id);
    hello.set_numerics_id(options_.numerics_id);
    hello.set_cache_dtype(ToProto(engine_.geometry().dtype));
    if (options_.communicators) *hello.mutable_link_end() = options_.communicators->end();
    KVRELAY_RETURN_IF_ERROR(SendMessage());
    *message_.mutable_manifest() =
        MakeManifest(fingerprint_, engine_.geometry(), wire_dtype_, tokens, provenance);
    return SendMessage();
  }

  absl::Status SendChunks(KvExport& source) {
    ExportProgress progress;
    while (true) {
      if (progress.outcome) KVRELAY_RETURN_IF_ERROR(*progress.outcome);
      if (std::exchange(progress.needs_history, false)) {
        KVRELAY_RETURN_IF_ERROR(ReceiveHistory(source.pages(), progress.num_cached_tokens));
        source.Resume();
      } else if (NextLayer(progress.num_ready)) {
        KVRELAY_RETURN_IF_ERROR(SendNext(source.pages(), progress.num_ready));
      } else if (progress.outcome) {
        return SendEnd(progress);
      } else if (Clock::now() >= next_heartbeat_) {
        message_.mutable_heartbeat();
        KVRELAY_RETURN_IF_ERROR(SendMessage());
      } else {
        progress = source.Await(progress.revision, next_heartbeat_);
      }
    }
  }

  absl::Status ReceiveHistory(const PinnedPages& pages, int first) {
    message_.mutable_need_history()->set_first_position(first);
    KVRELAY_RETURN_IF_ERROR(SendMessage());
    ChunkSink sink(pages, {first, /*end=*/cursors_.front()});
    for (v1::PrefillRequest request; !sink.is_complete();) {
      KVRELAY_RETURN_IF_ERROR(transport_.Receive(request, Deadline()));
      KVRELAY_RETURN_IF_ERROR(sink.Take(request.chunk(), history_dtype_));
    }
    return absl::OkStatus();
  }

  // The layer that is furthest behind, of those with something to send. That way positions become
  // whole early, and a hand-off that breaks leaves the caller with as many as it can.
  std::optional<int> NextLayer(std::span<const int> num_ready) const {
    std::optional<int> next;
    for (int layer = 0; layer < std::ssize(num_ready); ++layer) {
      if (cursors_[layer] >= num_ready[layer]) continue;
      if (!next || cursors_[layer] < cursors_[*next]) next = layer;
    }
    return next;
  }

  // Sends as many of the chunks that are ready as the channel takes at once.
  absl::Status SendNext(const PinnedPages& pages, std::span<const int> num_ready) {
    std::vector<KvSlots> chunks;
    while (const std::optional<int> layer = NextLayer(num_ready)) {
      int& cursor = cursors_[*layer];
      const int count = ChunkTokens(cursor, num_ready[*layer], max_chunk_tokens_);
      chunks.push_back(pages.Slots(*layer, cursor, count));
      if (chunks.size() > 1 && !channel_->CanBatch(pages.store(), chunks)) {
        chunks.pop_back();
        break;
      }
      cursor += count;
    }
    KVRELAY_RETURN_IF_ERROR(channel_->Send(pages.store(), chunks, result_.size_bytes));
    next_heartbeat_ = Clock::now() + heartbeat_;
    return absl::OkStatus();
  }

  absl::Status SendEnd(const ExportProgress& progress) {
    v1::PrefillEnd& end = *message_.mutable_end();
    end.set_cached_tokens(progress.num_cached_tokens);
    end.set_queue_ms(ToMillis(progress.queue));
    end.set_compute_ms(ToMillis(progress.compute));
    const EngineStats stats = engine_.stats();
    end.set_queued_tokens(stats.num_queued_tokens);
    end.set_seconds_per_token(stats.seconds_per_token);
    return SendMessage();
  }

  absl::Status SendMessage() {
    next_heartbeat_ = Clock::now() + heartbeat_;
    return transport_.Send(message_, Deadline());
  }

  TimePoint Deadline() const { return Clock::now() + options_.stall_timeout; }

  Engine& engine_;
  SendingTransport& transport_;
  const SenderOptions& options_;
  const std::stop_token& hung_up_;
  SendResult& result_;

  Fingerprint fingerprint_;
  DType wire_dtype_{};
  DType history_dtype_{};
  int max_chunk_tokens_ = 0;
  std::unique_ptr<ChunkSender> channel_;
  Duration heartbeat_{};
  TimePoint next_heartbeat_;
  std::vector<int> cursors_;  // [num_layers] the next position to send
  v1::PrefillResponse message_;
};

}  // namespace

SendResult SendKv(Engine& engine, SendingTransport& transport, const SenderOptions& options,
                  const std::stop_token& hung_up) {
  SendResult result;
  result.status = Sender(engine, transport, options, hung_up, result).Run();
  return result;
}

}  // namespace kvrelay
