#include "common/transfer/receiver.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "common/base/status.h"
#include "common/format/kv_block.h"
#include "common/net/convert.h"
#include "common/transfer/nccl/nccl_chunks.h"
#include "common/transfer/protocol.h"
#include "common/transfer/residual_stream.h"

namespace kvrelay {
namespace {

using Response = v1::PrefillResponse;

constexpr int kHeartbeatsPerStall = 4;
// The peer does not say what its own --stall-timeout is.
constexpr Duration kMaxCallerSilence = std::chrono::milliseconds(250);

// Limits a duration that a peer reports, so that it is safe to compute with.
double PlausibleSeconds(double seconds) { return seconds > 0 ? std::min(seconds, 1e6) : 0; }

// One hand-off, from the decode worker's side.
class Receiver {
 public:
  Receiver(const KvImport& import, const HandoffPart& part, const Fingerprint& fingerprint,
           ReceivingTransport& transport, const ReceiverOptions& options)
      : import_(import),
        part_(part),
        tokens_(std::span(import.tokens).first(part.positions.end)),
        fingerprint_(fingerprint),
        geometry_(import.pages.store().geometry()),
        transport_(transport),
        options_(options),
        sink_(import.pages, part.positions, import.first_window_position) {
    if (part.layers.has_first()) return;
    sink_.KeepOnly(part.layers);
    if (!part.layers.has_last()) next_output_ = part.positions.begin;
  }

  ReceiveResult Run() {
    result_.import.status = Exchange();
    result_.import.num_tokens = NumDone() - part_.positions.begin;
    return result_;
  }

 private:
  absl::Status Exchange() {
    KVRELAY_RETURN_IF_ERROR(SendOpen());
    KVRELAY_RETURN_IF_ERROR(Expect(Response::kHello));
    KVRELAY_RETURN_IF_ERROR(TakeHello(message_.hello()));
    KVRELAY_RETURN_IF_ERROR(Expect(Response::kManifest));
    KVRELAY_ASSIGN_OR_RETURN(wire_dtype_, CheckManifest(message_.manifest(), fingerprint_,
                                                        geometry_, tokens_, import_.provenance));
    // No checksum covers the type, and two of them have the same size.
    if (wire_dtype_ != Smaller(geometry_, peer_dtype_, asked_dtype_)) {
      return Error(absl::StatusCode::kDataLoss, "the manifest's dtype is ",
                   kvrelay::NameOf(wire_dtype_), ", which is not the one agreed");
    }
    result_.import.has_other_numerics |= wire_dtype_ != geometry_.dtype;
    channel_ = OpenChannel();
    may_upload_ = part_.offers_history;
    while (NumDone() < part_.positions.end) {
      KVRELAY_RETURN_IF_ERROR(Expect(Response::kChunk));
      may_upload_ = false;
      KVRELAY_RETURN_IF_ERROR(
          message_.has_residuals()
              ? PassResidualsOn()
              : Explain(channel_->Take(message_, sink_, result_.import.size_bytes)));
      if (part_.on_progress) part_.on_progress(NumDone());
    }
    KVRELAY_RETURN_IF_ERROR(Expect(Response::kEnd));
    const v1::PrefillEnd& end = message_.end();
    result_.import.remote_queue = FromSeconds(PlausibleSeconds(end.queue_ms() / 1e3));
    result_.import.remote_compute = FromSeconds(PlausibleSeconds(end.compute_ms() / 1e3));
    result_.num_queued_tokens = std::clamp<int64_t>(end.queued_tokens(), 0, kMaxPosition);
    result_.seconds_per_token = PlausibleSeconds(end.seconds_per_token());
    // Lets the peer close the call, so that it does not see a hand-off that worked as cancelled.
    transport_.Receive(message_, Clock::now() + options_.stall_timeout).IgnoreError();
    return absl::OkStatus();
  }

  // The position up to which the stage has delivered all that it owes.
  int NumDone() const {
    return std::min(sink_.num_whole(), next_output_.value_or(part_.positions.end));
  }

  // The next stage may start as soon as it has these, so the KV that it relies on must be here.
  absl::Status PassResidualsOn() {
    KVRELAY_ASSIGN_OR_RETURN(Residuals residuals,
                             ReadResiduals(message_.residuals(), part_.layers.end, part_.positions,
                                           options_.hidden_size));
    const SlotRange tokens = residuals.tokens;
    // The first stage starts to compute where its cache ends, and sends every layer up to there.
    if (!next_output_ && sink_.num_whole() == tokens.begin &&
        sink_.OthersEndAt(part_.layers, tokens.begin)) {
      sink_.KeepOnly(part_.layers);
      next_output_ = tokens.begin;
    }
    if (next_output_ != tokens.begin || sink_.num_whole() < tokens.end) {
      return Error(absl::StatusCode::kDataLoss, "its residuals at position ", tokens.begin,
                   " do not follow the KV that it has sent");
    }
    next_output_ = tokens.end;
    part_.output(std::move(residuals));
    return absl::OkStatus();
  }

  // Sends heartbeats until the stage before has more residuals, and then those.
  absl::Status SupplyResiduals() {
    v1::PrefillRequest request;
    while (!part_.stop.stop_requested()) {
      const Residuals next =
          part_.input->Take(MaxResidualTokens(options_.hidden_size),
                            Clock::now() + std::min(Heartbeat(), kMaxCallerSilence), part_.stop);
      if (!next.empty()) {
        num_supplied_ += next.tokens.size();
        WriteResiduals(next, next.tokens, *request.mutable_residuals());
        return Send(request);
      }
      request.mutable_heartbeat();
      KVRELAY_RETURN_IF_ERROR(Send(request));
    }
    return absl::CancelledError("the shared prompt was given up");
  }

  Duration Heartbeat() const { return options_.stall_timeout / kHeartbeatsPerStall; }

  std::unique_ptr<ChunkReceiver> OpenChannel() {
    if (!nccl_peer_) return CreateStreamReceiver(transport_, wire_dtype_);
    return CreateNcclReceiver(*options_.communicators, *nccl_peer_, transport_, cancel_,
                              wire_dtype_, options_.stall_timeout);
  }

  absl::Status SendOpen() {
    v1::PrefillRequest request;
    v1::PrefillOpen& open = *request.mutable_open();
    open.set_protocol_version(kProtocolVersion);
    open.set_request_id(import_.request_id);
    *open.mutable_fingerprint() = ToProto(fingerprint_);
    open.mutable_tokens()->Add(tokens_.begin(), tokens_.end());
    open.set_first_position(part_.positions.begin);
    open.set_dtype(ToProto(asked_dtype_));
    open.set_tenant(import_.tenant);
    open.set_priority(import_.priority);
    open.set_granted_priority(import_.granted_priority);
    open.set_heartbeat_ms(std::max(1.0, ToMillis(Heartbeat())));
    if (part_.offers_history) open.set_history_dtype(ToProto(geometry_.dtype));
    if (geometry_.window.size > 0) {
      open.mutable_window()->set_first_position(import_.first_window_position);
    }
    if (options_.communicators) *open.mutable_link_end() = options_.communicators->end();
    if (const Provenance& provenance = import_.provenance; !provenance.is_derived()) {
      v1::PrefillDeparture& departure = *open.mutable_departure();
      departure.set_derived_tokens(std::min(provenance.num_derived, open.tokens_size()));
      AddRuns(provenance.positions.Runs(open.tokens_size()), *departure.mutable_positions());
      if (import_.embeddings) AddEmbeddings(*import_.embeddings, departure);
    }
    if (!part_.layers.is_all()) {
      v1::PrefillStage& stage = *open.mutable_stage();
      stage.set_first_layer(part_.layers.begin);
      stage.set_end_layer(std::min(part_.layers.end, geometry_.num_layers));
      stage.set_step_tokens(part_.step_tokens);
    }
    return Send(request);
  }

  // Adds only the embeddings of the positions that are asked for.
  void AddEmbeddings(const Embeddings& embeddings, v1::PrefillDeparture& departure) const {
    const auto values_from = [&](int position) {
      const size_t row =
          std::ranges::lower_bound(embeddings.indices, position) - embeddings.indices.begin();
      return embeddings.values.begin() +
             row * (embeddings.values.size() / embeddings.indices.size());
    };
    departure.mutable_embeddings()->Add(values_from(part_.positions.begin),
                                        values_from(part_.positions.end));
  }

  absl::Status Send(const v1::PrefillRequest& request) {
    return Explain(transport_.Send(request, Clock::now() + options_.stall_timeout));
  }

  absl::Status UploadHistory(int first) {
    const int end = part_.positions.begin;
    if (first < 0 || first >= end) {
      return Error(absl::StatusCode::kDataLoss, "it asked for the history from position ", first,
                   ", of ", end);
    }
    const std::vector<int> cursors =
        FirstCursors(geometry_, {first, end}, geometry_.window.FirstSlot(end));
    v1::PrefillRequest request;
    for (int layer = 0; layer < geometry_.num_layers; ++layer) {
      const LayerShape shape = geometry_.ShapeOf(layer);
      if (shape.is_recurrent())
        KVRELAY_RETURN_IF_ERROR(Upload(import_.pages.FirstState(layer), request));
      for (int next = cursors[layer], count = 0; shape.has_pages() && next < end; next += count) {
        count = ChunkTokens(next, end, SlotsPerChunk(shape, geometry_.dtype));
        KVRELAY_RETURN_IF_ERROR(Upload(import_.pages.Slots(layer, next, count), request));
      }
    }
    return absl::OkStatus();
  }

  // `request` is only there so that every chunk uses the same memory.
  absl::Status Upload(const KvSlots& slots, v1::PrefillRequest& request) {
    v1::KvChunk& chunk = *request.mutable_chunk();
    std::string& payload = *chunk.mutable_payload();
    payload.resize(PayloadBytes(geometry_, slots, geometry_.dtype));
    import_.pages.store().Gather(slots, geometry_.dtype, payload.data());
    SealChunk(slots.layer, {slots.first, slots.first + slots.count},
              ChunkHeads(geometry_.ShapeOf(slots.layer)), payload, chunk);
    KVRELAY_RETURN_IF_ERROR(Send(request));
    result_.import.uploaded_bytes += std::ssize(payload);
    return absl::OkStatus();
  }

  // Receives the next message that is neither a heartbeat nor a request of the peer's. It must be
  // of this kind, where kChunk stands for whatever the channel accepts, and for a stage's
  // residuals.
  absl::Status Expect(Response::KindCase kind) {
    TimePoint give_up = Clock::now() + options_.queue_timeout;
    while (true) {
      KVRELAY_RETURN_IF_ERROR(
          Explain(transport_.Receive(message_, Clock::now() + options_.stall_timeout)));
      if (kind == Response::kChunk ? HasResults() : message_.kind_case() == kind) {
        return absl::OkStatus();
      }
      const bool wants_history = message_.has_need_history() && std::exchange(may_upload_, false);
      if (wants_history || (message_.has_need_residuals() && OwesResiduals())) {
        KVRELAY_RETURN_IF_ERROR(wants_history
                                    ? UploadHistory(message_.need_history().first_position())
                                    : SupplyResiduals());
        give_up = Clock::now() + options_.queue_timeout;
        continue;
      }
      if (!message_.has_heartbeat()) break;
      if (Clock::now() < give_up) continue;
      return Error(absl::StatusCode::kDeadlineExceeded, "it is alive but sent no KV for ",
                   ToSeconds(options_.queue_timeout), " s (--prefill-timeout)");
    }
    return Error(absl::StatusCode::kDataLoss, "it sent ", NameOf(message_.kind_case()),
                 " in place of ", NameOf(kind), ", with ", sink_.num_whole(), " of ",
                 tokens_.size(), " positions whole");
  }

  bool HasResults() const {
    return channel_->Accepts(message_) || (message_.has_residuals() && !part_.layers.has_last());
  }
  bool OwesResiduals() const { return part_.input && num_supplied_ < part_.positions.size(); }

  static std::string NameOf(Response::KindCase kind) {
    const auto* field = Response::descriptor()->FindFieldByNumber(kind);
    return field ? Cat("`", field->name(), "`") : "an unknown message";
  }

  absl::Status Explain(const absl::Status& status) const {
    if (!absl::IsDeadlineExceeded(status)) return status;
    return Error(status.code(), "it was silent for ", ToSeconds(options_.stall_timeout),
                 " s (--stall-timeout)");
  }

  absl::Status TakeHello(const v1::PrefillHello& hello) {
    if (hello.protocol_version() != kProtocolVersion) {
      return Error(absl::StatusCode::kFailedPrecondition, "it speaks protocol version ",
                   hello.protocol_version(), ", and this worker ", kProtocolVersion);
    }
    result_.boot_id = hello.boot_id();
    result_.numerics_id = hello.numerics_id();
    KVRELAY_ASSIGN_OR_RETURN(peer_dtype_, FromProto(hello.cache_dtype()));
    result_.import.has_other_numerics =
        hello.numerics_id() != options_.numerics_id || peer_dtype_ != geometry_.dtype;
    if (options_.communicators && options_.communicators->Suits(hello.link_end())) {
      nccl_peer_ = hello.link_end();
    }
    return absl::OkStatus();
  }

  const KvImport& import_;
  const HandoffPart& part_;
  const std::span<const Token> tokens_;  // up to the end of the part
  const Fingerprint& fingerprint_;
  const KvGeometry& geometry_;
  ReceivingTransport& transport_;
  const ReceiverOptions& options_;

  const DType asked_dtype_ =
      Smaller(geometry_, geometry_.dtype, options_.wire_dtype.value_or(geometry_.dtype));
  DType peer_dtype_{};
  DType wire_dtype_{};
  ChunkSink sink_;
  bool may_upload_ = false;
  int num_supplied_ = 0;            // tokens whose residuals the peer has been sent
  std::optional<int> next_output_;  // where its next residuals start, once that is known
  Response message_;                // reused, so that every chunk is parsed into the same memory
  ReceiveResult result_;
  CancelOnStop cancel_{part_.stop, transport_};
  std::optional<v1::LinkEnd> nccl_peer_;  // Set if the peer's chunks may come over NCCL
  std::unique_ptr<ChunkReceiver> channel_;
};

}  // namespace

ReceiveResult ReceiveKv(const KvImport& import, const HandoffPart& part,
                        const Fingerprint& fingerprint, ReceivingTransport& transport,
                        const ReceiverOptions& options) {
  return Receiver(import, part, fingerprint, transport, options).Run();
}

}  // namespace kvrelay
