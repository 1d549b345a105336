#include "common/transfer/sender.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "common/base/status.h"
#include "common/engine/kv_export.h"
#include "common/net/convert.h"
#include "common/transfer/nccl/nccl_chunks.h"
#include "common/transfer/open_message.h"
#include "common/transfer/protocol.h"
#include "common/transfer/residual_stream.h"

namespace kvrelay {
namespace {

constexpr int kDefaultHeartbeatMillis = 1000;
constexpr int kMinHeartbeatMillis = 10;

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
    KVRELAY_ASSIGN_OR_RETURN(ExportRequest wanted, ReadOpen(open, engine_.limits().num_layers));
    result_.request_id = open.request_id();
    layers_ = wanted.layers;
    if (const ModelInfo& model = engine_.model_info();
        !layers_.is_all() && !model.can_share_prompts) {
      return InvalidArgument("the layers of ", model.architecture, " cannot be computed in stages");
    }
    KVRELAY_RETURN_IF_ERROR(Configure(open));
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
    int64_t max_chunk_bytes = options_.chunk_bytes;  // A chunk has at least one slot.
    for (int layer = 0; layer < geometry.num_layers; ++layer) {
      max_chunk_bytes = std::max(max_chunk_bytes, geometry.ShapeOf(layer).SlotBytes(wire_dtype_));
    }
    heartbeat_ = std::chrono::milliseconds(
        open.heartbeat_ms() == 0 ? kDefaultHeartbeatMillis
                                 : std::max(open.heartbeat_ms(), kMinHeartbeatMillis));
    positions_ = {open.first_position(), open.tokens_size()};
    cursors_ = FirstCursors(geometry, positions_, open.window().first_position());
    if (open.has_window())
      first_history_window_position_ = geometry.window.FirstSlot(positions_.begin);
    num_residuals_in_ = num_residuals_out_ = positions_.begin;
    channel_ = OpenChannel(open.link_end(), max_chunk_bytes);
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
    return CreateNcclSender(*options_.communicators, peer, transport_, options, timeout);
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
      } else if (!progress.residuals.empty()) {
        KVRELAY_RETURN_IF_ERROR(SendResiduals(std::exchange(progress.residuals, {})));
      } else if (progress.outcome) {
        return SendEnd(progress);
      } else if (!progress.num_ready.empty() && NeedsResiduals()) {
        KVRELAY_RETURN_IF_ERROR(ReceiveResiduals(source));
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
    ChunkSink sink(pages, {first, /*end=*/positions_.begin}, first_history_window_position_);
    for (v1::PrefillRequest request; !sink.is_complete();) {
      KVRELAY_RETURN_IF_ERROR(transport_.Receive(request, Deadline()));
      KVRELAY_RETURN_IF_ERROR(sink.Take(request.chunk(), history_dtype_));
    }
    return absl::OkStatus();
  }

  // A later stage asks for more only once it has sent all that it was given, because it can send
  // nothing while it waits for the answer.
  bool NeedsResiduals() const {
    const int num_sent = layers_.has_last() ? cursors_.back() : num_residuals_out_;
    return !layers_.has_first() && num_sent == num_residuals_in_ && num_sent < positions_.end;
  }

  absl::Status ReceiveResiduals(KvExport& source) {
    message_.mutable_need_residuals();
    KVRELAY_RETURN_IF_ERROR(SendMessage());
    v1::PrefillRequest request;
    do {
      KVRELAY_RETURN_IF_ERROR(transport_.Receive(request, Deadline()));
    } while (request.has_heartbeat());
    KVRELAY_ASSIGN_OR_RETURN(Residuals residuals,
                             ReadResiduals(request.residuals(), layers_.begin,
                                           {num_residuals_in_, positions_.end}, hidden_size()));
    if (residuals.tokens.begin != std::exchange(num_residuals_in_, residuals.tokens.end)) {
      return absl::DataLossError("the caller left out the residuals of some tokens");
    }
    source.AddResiduals(std::move(residuals));
    return absl::OkStatus();
  }

  // Leaves out those of a history that was computed here only to be attended to.
  absl::Status SendResiduals(const Residuals& residuals) {
    int& next = num_residuals_out_ = std::max(num_residuals_out_, residuals.tokens.begin);
    while (next < residuals.tokens.end) {
      const int end = std::min(residuals.tokens.end, next + MaxResidualTokens(hidden_size()));
      WriteResiduals(residuals, {std::exchange(next, end), end}, *message_.mutable_residuals());
      KVRELAY_RETURN_IF_ERROR(SendMessage());
    }
    return absl::OkStatus();
  }

  int hidden_size() const { return engine_.model_info().hidden_size; }

  // The layer that is furthest behind, of those with something to send. That way positions become
  // whole early, and a hand-off that breaks leaves the caller with as many as it can.
  std::optional<int> NextLayer(std::span<const int> num_ready) const {
    std::optional<int> next;
    for (int layer = 0; layer < std::ssize(num_ready); ++layer) {
      if (cursors_[layer] >= num_ready[layer]) continue;
      const bool is_state = engine_.geometry().ShapeOf(layer).is_recurrent();
      if (is_state && num_ready[layer] < positions_.end) continue;
      if (!next || cursors_[layer] < cursors_[*next]) next = layer;
    }
    return next;
  }

  // Sends as many of the chunks that are ready as the channel takes at once.
  absl::Status SendNext(const PinnedPages& pages, std::span<const int> num_ready) {
    std::vector<KvSlots> chunks;
    while (const std::optional<int> layer = NextLayer(num_ready)) {
      int& cursor = cursors_[*layer];
      const LayerShape shape = engine_.geometry().ShapeOf(*layer);
      const int max_tokens =
          std::max<int64_t>(1, options_.chunk_bytes / shape.SlotBytes(wire_dtype_));
      const int count = shape.is_recurrent() ? positions_.size()
                                             : ChunkTokens(cursor, num_ready[*layer], max_tokens);
      chunks.push_back(shape.is_recurrent() ? pages.FinalState(*layer)
                                            : pages.Slots(*layer, cursor, count));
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
    end.set_queued_tokens(std::llround(stats.num_local_tokens));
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
  std::unique_ptr<ChunkSender> channel_;
  Duration heartbeat_{};
  TimePoint next_heartbeat_;
  SlotRange positions_;       // those that the caller wants
  std::vector<int> cursors_;  // [num_layers] the next position to send
  int first_history_window_position_ = 0;
  // In a shared prompt: this stage's layers, and the positions up to which residuals have come and
  // gone.
  LayerRange layers_;
  int num_residuals_in_ = 0;
  int num_residuals_out_ = 0;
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
