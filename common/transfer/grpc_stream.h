// A KvTransport over one gRPC stream.
#pragma once

#include <absl/functional/function_ref.h>
#include <grpcpp/channel.h>
#include <grpcpp/generic/generic_stub.h>

#include <condition_variable>
#include <mutex>
#include <optional>

#include "common/base/status.h"
#include "common/base/traceparent.h"
#include "common/net/client_reactor.h"
#include "common/net/convert.h"
#include "common/net/grpc_setup.h"
#include "common/transfer/grpc_codec.h"

namespace kvrelay {

// The result of an operation, which one of gRPC's threads hands to the transfer's thread.
template <typename T>
class Completion {
 public:
  // This object must outlive the call. The thread that it wakes finds the lock free.
  void Put(T value) {
    {
      const std::lock_guard lock(mutex_);
      value_ = std::move(value);
    }
    filled_.notify_one();
  }

  // As Put(), but Take()'s caller may destroy this object at once.
  void PutLast(T value) {
    const std::lock_guard lock(mutex_);
    value_ = std::move(value);
    filled_.notify_one();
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
class GrpcStream : public Transport, public Reactor {
 public:
  absl::Status Send(const typename Transport::Outgoing& message, TimePoint deadline) final {
    KVRELAY_RETURN_IF_ERROR(StartSending(Encode(message), deadline));
    return Flush();
  }

  absl::Status Receive(typename Transport::Incoming& message, TimePoint deadline) final {
    return ReceiveWith([&](grpc::ByteBuffer& wire) { return Decode(wire, message); }, deadline);
  }

  // As Receive(), with another function in the place of Decode().
  absl::Status ReceiveWith(absl::FunctionRef<bool(grpc::ByteBuffer&)> decode, TimePoint deadline) {
    KVRELAY_RETURN_IF_ERROR(Flush());
    if (!std::exchange(is_reading_, true)) this->StartRead(&incoming_);
    KVRELAY_RETURN_IF_ERROR(Await(read_, deadline));
    grpc::ByteBuffer wire;
    wire.Swap(&incoming_);
    this->StartRead(&incoming_);
    if (!decode(wire)) outcome_ = absl::DataLossError("a message is not valid protobuf");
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

  absl::Status Await(Completion<bool>& completion, TimePoint deadline) {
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
  Completion<bool> read_;
  Completion<bool> written_;
  absl::Status outcome_;
};

// Starts a call of `method`, which streams both ways.
template <typename Transport>
class ClientStream final
    : public GrpcStream<
          Transport, ClientReactor<grpc::ClientBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer>>> {
 public:
  ClientStream(std::shared_ptr<grpc::Channel> channel, std::string method,
               const Credentials& credentials, const std::string& traceparent = "")
      : method_(std::move(method)) {
    credentials.Present(context_);
    if (!traceparent.empty()) context_.AddMetadata(kTraceparent, traceparent);
    grpc::GenericStub(std::move(channel))
        .PrepareBidiStreamingCall(&context_, method_, /*options=*/{}, this);
    this->AddHold();  // operations start outside reactions
    this->StartCall();
  }

  ~ClientStream() override {
    if (!has_ended_) CauseOfEnd(Clock::now()).IgnoreError();
  }

  void Cancel() override { context_.TryCancel(); }

 private:
  absl::Status CauseOfEnd(TimePoint deadline) override {
    has_ended_ = true;
    this->RemoveHold();
    if (!status_.IsFilledBy(deadline)) Cancel();
    const absl::Status status = status_.Take();
    return status.ok() ? absl::OutOfRangeError("the peer ended the call") : status;
  }

  void OnDone(const grpc::Status& status) override { status_.PutLast(FromGrpc(status)); }

  const std::string method_;
  grpc::ClientContext context_;
  Completion<absl::Status> status_;
  bool has_ended_ = false;
};

}  // namespace kvrelay
