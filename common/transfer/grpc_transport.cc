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

}  // namespace

std::unique_ptr<ReceivingTransport> CallOverGrpc(std::shared_ptr<grpc::Channel> channel,
                                                 const Credentials& credentials,
                                                 const std::string& traceparent) {
  return std::make_unique<ClientStream<ReceivingTransport>>(
      std::move(channel), Cat("/", v1::PrefillService::service_full_name(), "/Prefill"),
      credentials, traceparent);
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
