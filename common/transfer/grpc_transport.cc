#include "common/transfer/grpc_transport.h"

#include <condition_variable>
#include <mutex>
#include <optional>

#include "common/rpc/convert.h"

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

// Blocking calls, with deadlines, on top of a client's or a server's reactor.
template <typename Outgoing, typename Incoming, typename Reactor>
class Stream : public KvTransport<Outgoing, Incoming>, public Reactor {
 public:
  absl::Status Send(const Outgoing& message, TimePoint deadline) final {
    if (outcome_.ok()) {
      this->StartWrite(&message);
      Await(deadline);
    }
    return outcome_;
  }

  absl::Status Receive(Incoming& message, TimePoint deadline) final {
    if (outcome_.ok()) {
      this->StartRead(&message);
      Await(deadline);
    }
    return outcome_;
  }

 private:
  // Why the stream takes no more operations. Called once at most.
  virtual absl::Status CauseOfEnd(TimePoint deadline) = 0;

  void OnWriteDone(bool ok) final { completion_.Put(ok); }
  void OnReadDone(bool ok) final { completion_.Put(ok); }

  void Await(TimePoint deadline) {
    if (!completion_.IsFilledBy(deadline)) {
      // gRPC holds the message until it completes the operation, which cancelling makes it do.
      this->Cancel();
      completion_.Take();
      outcome_ = absl::DeadlineExceededError("the peer did not respond in time");
    } else if (!completion_.Take()) {
      outcome_ = CauseOfEnd(deadline);
    }
  }

  Slot<bool> completion_;
  absl::Status outcome_;
};

class ClientStream final
    : public Stream<v1::PrefillRequest, v1::PrefillResponse,
                    grpc::ClientBidiReactor<v1::PrefillRequest, v1::PrefillResponse>> {
 public:
  explicit ClientStream(v1::PrefillService::Stub& stub) {
    stub.async()->Prefill(&context_, this);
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

  grpc::ClientContext context_;
  Slot<absl::Status> status_;
  bool has_ended_ = false;
};

class ServerStream final
    : public Stream<v1::PrefillResponse, v1::PrefillRequest,
                    grpc::ServerBidiReactor<v1::PrefillRequest, v1::PrefillResponse>> {
 public:
  explicit ServerStream(grpc::CallbackServerContext& context) : context_(context) {}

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

std::unique_ptr<ReceivingTransport> CallOverGrpc(v1::PrefillService::Stub& stub) {
  return std::make_unique<ClientStream>(stub);
}

grpc::ServerBidiReactor<v1::PrefillRequest, v1::PrefillResponse>* AnswerOverGrpc(
    grpc::CallbackServerContext& context, WorkQueue& threads, HandoffHandler handler) {
  auto* const stream = new ServerStream(context);
  const bool is_running = threads.Submit([stream, handler = std::move(handler)]() mutable {
    stream->Finish(ToGrpc(handler(*stream, stream->hung_up())));
  });
  if (!is_running) {
    stream->Finish({grpc::RESOURCE_EXHAUSTED, "too many hand-offs are open (--max-requests)"});
  }
  return stream;
}

}  // namespace kvrelay
