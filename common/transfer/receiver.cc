#include "common/transfer/receiver.h"

#include <algorithm>

#include "common/base/status.h"
#include "common/rpc/convert.h"
#include "common/transfer/protocol.h"

namespace kvrelay {
namespace {

using Response = v1::PrefillResponse;

constexpr int kHeartbeatsPerStall = 4;

class Receiver {
 public:
  Receiver(const KvImport& import, const Fingerprint& fingerprint, ReceivingTransport& transport,
           const ReceiverOptions& options)
      : import_(import),
        fingerprint_(fingerprint),
        geometry_(import.pages.store().geometry()),
        transport_(transport),
        options_(options),
        cursors_(geometry_.num_layers, import.first_position) {}

  ReceiveResult Run() {
    const std::stop_callback cancel(import_.stop, [this] { transport_.Cancel(); });
    result_.import.status = Converse();
    result_.import.num_tokens = num_whole() - import_.first_position;
    return result_;
  }

 private:
  // A position has arrived when every layer of it has.
  int num_whole() const { return std::ranges::min(cursors_); }

  absl::Status Converse() {
    KVRELAY_RETURN_IF_ERROR(SendOpen());
    KVRELAY_RETURN_IF_ERROR(Expect(Response::kHello));
    KVRELAY_RETURN_IF_ERROR(TakeHello(message_.hello()));
    KVRELAY_RETURN_IF_ERROR(Expect(Response::kManifest));
    KVRELAY_ASSIGN_OR_RETURN(
        wire_dtype_, CheckManifest(message_.manifest(), fingerprint_, geometry_, import_.tokens));
    result_.import.is_converted |= wire_dtype_ != geometry_.dtype;
    while (num_whole() < std::ssize(import_.tokens)) {
      KVRELAY_RETURN_IF_ERROR(Expect(Response::kChunk));
      KVRELAY_RETURN_IF_ERROR(TakeChunk(message_.chunk()));
    }
    KVRELAY_RETURN_IF_ERROR(Expect(Response::kEnd));
    result_.import.remote_queue = FromSeconds(message_.end().queue_ms() / 1e3);
    result_.import.remote_compute = FromSeconds(message_.end().compute_ms() / 1e3);
    // Lets the peer close the call, so that it does not see a hand-off that worked as cancelled.
    transport_.Receive(message_, Clock::now() + options_.stall_timeout).IgnoreError();
    return absl::OkStatus();
  }

  absl::Status SendOpen() {
    v1::PrefillRequest request;
    v1::PrefillOpen& open = *request.mutable_open();
    open.set_protocol_version(kProtocolVersion);
    open.set_request_id(import_.request_id);
    *open.mutable_fingerprint() = ToProto(fingerprint_);
    open.mutable_tokens()->Add(import_.tokens.begin(), import_.tokens.end());
    open.set_first_position(import_.first_position);
    open.set_dtype(ToProto(
        Smaller(geometry_, geometry_.dtype, options_.wire_dtype.value_or(geometry_.dtype))));
    open.set_heartbeat_ms(std::max(1.0, ToMillis(options_.stall_timeout) / kHeartbeatsPerStall));
    return Explain(transport_.Send(request, Clock::now() + options_.stall_timeout));
  }

  // Receives the next message that is not a heartbeat, which must be of this kind.
  absl::Status Expect(Response::KindCase kind) {
    const TimePoint give_up = Clock::now() + options_.queue_timeout;
    while (true) {
      KVRELAY_RETURN_IF_ERROR(
          Explain(transport_.Receive(message_, Clock::now() + options_.stall_timeout)));
      if (message_.kind_case() == kind) return absl::OkStatus();
      if (!message_.has_heartbeat()) break;
      if (Clock::now() < give_up) continue;
      return Error(absl::StatusCode::kDeadlineExceeded, "it is alive but sent no KV for ",
                   ToSeconds(options_.queue_timeout), " s (--prefill-timeout)");
    }
    return Error(absl::StatusCode::kDataLoss, "it sent ", NameOf(message_.kind_case()),
                 " in place of ", NameOf(kind), ", with ", num_whole(), " of ",
                 import_.tokens.size(), " positions whole");
  }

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
    result_.import.is_converted = hello.cache_dtype() != ToProto(geometry_.dtype);
    return absl::OkStatus();
  }

  absl::Status TakeChunk(const v1::KvChunk& chunk) {
    const int layer = chunk.layer();
    if (layer < 0 || layer >= geometry_.num_layers || chunk.first_position() != cursors_[layer] ||
        chunk.num_tokens() < 1 ||
        chunk.num_tokens() > std::ssize(import_.tokens) - cursors_[layer]) {
      return Error(absl::StatusCode::kDataLoss, "the chunk of layer ", layer, " at position ",
                   chunk.first_position(), " with ", chunk.num_tokens(), " tokens is out of place");
    }
    KVRELAY_RETURN_IF_ERROR(ScatterChunk(chunk, wire_dtype_, import_.pages));
    cursors_[layer] += chunk.num_tokens();
    result_.import.size_bytes += std::ssize(chunk.payload());
    return absl::OkStatus();
  }

  const KvImport& import_;
  const Fingerprint& fingerprint_;
  const KvGeometry& geometry_;
  ReceivingTransport& transport_;
  const ReceiverOptions& options_;

  DType wire_dtype_{};
  std::vector<int> cursors_;  // [num_layers] the next position to arrive
  Response message_;          // its payload is the staging buffer
  ReceiveResult result_;
};

}  // namespace

ReceiveResult ReceiveKv(const KvImport& import, const Fingerprint& fingerprint,
                        ReceivingTransport& transport, const ReceiverOptions& options) {
  return Receiver(import, fingerprint, transport, options).Run();
}

}  // namespace kvrelay
