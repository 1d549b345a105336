#include "common/transfer/grpc_transport.h"

#include "common/base/refusals.h"
#include "common/server/server_call.h"
#include "common/transfer/grpc_stream.h"

namespace kvrelay {
namespace {

class ServerStream final : public GrpcStream<SendingTransport, RawReactor> {
 public:
  explicit ServerStream(grpc::CallbackServerContext& context) : context_(context) {}

  absl::Status SendChunk(const v1::KvChunk& header, Staged payload, TimePoint deadline) override {
    return StartSending(EncodeChunk(header, std::move(payload)), deadline);
  }

  void Cancel() override { context_.TryCancel(); }
  std::stop_token hung_up() const { return hung_up_.get_token(); }

 private:
  absl::Status CauseOfEnd(TimePoint) override {
    return absl::CancelledError("the caller closed the stream");
  }

  void OnCancel() override { hung_up_.request_stop(); }
  void OnDone() override { delete this; }

  grpc::CallbackServerContext& context_;
  std::stop_source hung_up_;
};

class PrefillCall final : public ReceivingTransport {
 public:
  PrefillCall(std::shared_ptr<grpc::Channel> channel, const Credentials& credentials,
              const std::string& traceparent)
      : stream_(std::move(channel), Cat("/", v1::PrefillService::service_full_name(), "/Prefill"),
                credentials, traceparent) {}

  absl::Status Send(const Outgoing& message, TimePoint deadline) override {
    return stream_.Send(message, deadline);
  }

  absl::Status Receive(Incoming& message, TimePoint deadline) override {
    payload_.clear();  // gRPC can then read into the same memory, which is still in cache.
    return stream_.ReceiveWith(
        [&](grpc::ByteBuffer& wire) { return DecodeInPlace(wire, message, payload_); }, deadline);
  }

  std::vector<std::string_view> PayloadOf(const Incoming& message) const override {
    std::vector<std::string_view> pieces = {message.chunk().payload()};
    for (const grpc::Slice& slice : payload_) pieces.push_back(SliceBytes(slice));
    return pieces;
  }

  void Cancel() override { stream_.Cancel(); }

 private:
  ClientStream<KvTransport<Outgoing, Incoming>> stream_;
  std::vector<grpc::Slice> payload_;  // of the latest chunk, unless its message holds that
};

}  // namespace

std::unique_ptr<ReceivingTransport> CallOverGrpc(std::shared_ptr<grpc::Channel> channel,
                                                 const Credentials& credentials,
                                                 const std::string& traceparent) {
  return std::make_unique<PrefillCall>(std::move(channel), credentials, traceparent);
}

RawReactor* AnswerOverGrpc(grpc::CallbackServerContext& context, WorkQueue& threads,
                           HandoffHandler handler) {
  auto* const stream = new ServerStream(context);
  const bool is_running =
      threads.Submit([stream, &context, handler = std::move(handler)]() mutable {
        absl::Status status = handler(*stream, stream->hung_up());
        status.Update(stream->Flush());  // a chunk may still be on its way
        stream->Finish(Conclude(context, status));
      });
  if (!is_running) stream->Finish(Conclude(context, TooManyCalls()));
  return stream;
}

}  // namespace kvrelay
