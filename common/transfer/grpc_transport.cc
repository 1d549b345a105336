#include "common/transfer/grpc_transport.h"

#include <grpcpp/channel.h>
#include <grpcpp/generic/generic_stub.h>

#include <condition_variable>
#include <mutex>
#include <optional>

#include "common/base/status.h"
#include "common/base/traceparent.h"
#include "common/rpc/convert.h"
#include "common/transfer/grpc_codec.h"

namespace kvrelay {
namespace {

// A value that one of gRPC's threads hands to the transfer's thread.
template <typename T>
class Slot {
 public:
  void Put(T value) {
    const std::lock_guard lock(mutex_);
    value_ = std::move(value);
    filled_.notify_one();  // under the lock: the taker may destroy the slot at once
  }

  bool IsFilledBy(TimePoint deadline) {
    std::unique_lock lock(mutex_);
    return filled_.wait_until(lock, deadline, [this] { return value_.has_value(); });
  }

  T Take() {
    std::unique_lock lock(mutex_);
    filled_.wait(lock, [this] { return value_.has_value(); });
    return *std::exchange(value_, std::nullopt);
  }

 private:
  std::mutex mutex_;
  std::condition_variable filled_;
  std::optional<T> value_;
};

// Blocking calls, with deadlines, on top of a client's or a server's reactor. One read and one
// write may be in flight, so that gRPC moves a message while the transfer's thread works on
// another.
template <typename Transport, typename Reactor>
class Stream : public Transport, public Reactor {
 public:
  absl::Status Send(const typename Transport::Outgoing& message, TimePoint deadline) final {
    KVRELAY_RETURN_IF_ERROR(StartSending(Encode(message), deadline));
    return Flush();
  }

  absl::Status Receive(typename Transport::Incoming& message, TimePoint deadline) final {
    KVRELAY_RETURN_IF_ERROR(Flush());
    if (!std::exchange(is_reading_, true)) this->StartRead(&incoming_);
    KVRELAY_RETURN_IF_ERROR(Await(read_, deadline));
    grpc::ByteBuffer wire;
    wire.Swap(&incoming_);
    this->StartRead(&incoming_);
    if (!Decode(wire, message)) outcome_ = absl::DataLossError("a message is not valid protobuf");
    return outcome_;
  }

  // Waits for the write in flight, if there is one. Returns the stream's first failure.
  absl::Status Flush() {
    return write_due_ ? Await(written_, *std::exchange(write_due_, std::nullopt)) : outcome_;
  }

 protected:
  absl::Status StartSending(grpc::ByteBuffer message, TimePoint deadline) {
    KVRELAY_RETURN_IF_ERROR(Flush());
    outgoing_.Swap(&message);
    write_due_ = deadline;
    this->StartWrite(&outgoing_);
    return absl::OkStatus();
  }

 private:
  // Why the stream takes no more operations. Called once at most.
  virtual absl::Status CauseOfEnd(TimePoint deadline) = 0;

  absl::Status Await(Slot<bool>& completion, TimePoint deadline) {
    if (!completion.IsFilledBy(deadline)) {
      // gRPC holds the message until it completes the operation, which cancelling makes it do.
      this->Cancel();
      completion.Take();
      outcome_ = absl::DeadlineExceededError("the peer did not respond in time");
    } else if (!completion.Take()) {
      outcome_ = CauseOfEnd(deadline);
    }
    return outcome_;
  }

  void OnWriteDone(bool ok) final { written_.Put(ok); }
  void OnReadDone(bool ok) final { read_.Put(ok); }

  grpc::ByteBuffer incoming_;
  grpc::ByteBuffer outgoing_;
  bool is_reading_ = false;
  std::optional<TimePoint> write_due_;  // set while a write is in flight
  Slot<bool> read_;
  Slot<bool> written_;
  absl::Status outcome_;
};

class ClientStream final
    : public Stream<ReceivingTransport,
                    grpc::ClientBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer>> {
 public:
  ClientStream(std::shared_ptr<grpc::Channel> channel, const std::string& traceparent) {
    if (!traceparent.empty()) context_.AddMetadata(kTraceparent, traceparent);
    grpc::GenericStub(std::move(channel))
        .PrepareBidiStreamingCall(&context_, method_, /*options=*/{}, this);
    AddHold();  // operations start outside reactions
    StartCall();
  }

  ~ClientStream() override {
    if (!has_ended_) CauseOfEnd(Clock::now()).IgnoreError();
  }

  void Cancel() override { context_.TryCancel(); }

 private:
  absl::Status CauseOfEnd(TimePoint deadline) override {
    has_ended_ = true;
    RemoveHold();
    if (!status_.IsFilledBy(deadline)) Cancel();
    const absl::Status status = status_.Take();
    return status.ok() ? absl::OutOfRangeError("the peer ended the call") : status;
  }

  void OnDone(const grpc::Status& status) override { status_.Put(FromGrpc(status)); }

  const std::string method_ = Cat("/", v1::PrefillService::service_full_name(), "/Prefill");
  grpc::ClientContext context_;
  Slot<absl::Status> status_;
  bool has_ended_ = false;
};

class ServerStream final : public Stream<SendingTransport, RawReactor> {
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
                                                 const std::string& traceparent) {
  return std::make_unique<ClientStream>(std::move(channel), traceparent);
}

RawReactor* AnswerOverGrpc(grpc::CallbackServerContext& context, WorkQueue& threads,
                           HandoffHandler handler) {
  auto* const stream = new ServerStream(context);
  const bool is_running = threads.Submit([stream, handler = std::move(handler)]() mutable {
    absl::Status status = handler(*stream, stream->hung_up());
    status.Update(stream->Flush());  // a chunk may still be on its way
    stream->Finish(ToGrpc(status));
  });
  if (!is_running) {
    stream->Finish({grpc::RESOURCE_EXHAUSTED, "too many hand-offs are open (--max-requests)"});
  }
  return stream;
}

}  // namespace kvrelay
