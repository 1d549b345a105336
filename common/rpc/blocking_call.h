// Streaming calls whose handlers read top to bottom, on a thread of their own.
#pragma once

#include <absl/functional/any_invocable.h>
#include <absl/status/statusor.h>
#include <grpcpp/server_context.h>
#include <grpcpp/support/server_callback.h>

#include <condition_variable>
#include <mutex>
#include <optional>
#include <stop_token>

#include "common/base/clock.h"
#include "common/base/status.h"
#include "common/base/work_queue.h"
#include "common/rpc/convert.h"

namespace kvrelay {

// `Reactor` is one of gRPC's server reactors that reads `In`, writes `Out` or does both. After a
// failure, the handler must return.
template <typename Reactor, typename In, typename Out>
class BlockingCall final : public Reactor {
 public:
  using Handler = absl::AnyInvocable<absl::Status(BlockingCall&)>;

  // The handler's result becomes the call's status. The reactor deletes itself.
  static Reactor* Start(grpc::CallbackServerContext& context, WorkQueue& threads, Handler handler) {
    auto* const call = new BlockingCall(context);
    const bool is_running = threads.Submit(
        [call, handler = std::move(handler)]() mutable { call->Finish(ToGrpc(handler(*call))); });
    if (!is_running) call->Finish(ToGrpc(TooManyCalls()));
    return call;
  }

  absl::Status Write(const Out& message, Duration patience) {
    this->StartWrite(&message);
    std::unique_lock lock(mutex_);
    const auto is_done = [this] { return written_.has_value(); };
    const bool is_late = !changed_.wait_for(lock, patience, is_done);
    if (is_late) {
      // gRPC holds the message until it completes the write, which cancelling makes it do.
      lock.unlock();
      context_.TryCancel();
      lock.lock();
      changed_.wait(lock, is_done);
    }
    if (*std::exchange(written_, std::nullopt) && !is_late) return absl::OkStatus();
    return is_late ? Silence(patience) : absl::CancelledError("the caller cancelled");
  }

  // Returns false once the caller has closed its side.
  absl::StatusOr<bool> Read(In& message, Duration patience) {
    while (true) {
      KVRELAY_ASSIGN_OR_RETURN(const bool is_readable, AwaitReadOrWake(patience));
      if (is_readable) break;
    }
    const std::lock_guard lock(mutex_);
    if (!*read_) {
      if (context_.IsCancelled()) return absl::CancelledError("the caller cancelled");
      return false;
    }
    message.Swap(&incoming_);
    read_.reset();
    is_reading_ = false;
    return true;
  }

  // Returns true when Read() will not block, and false after a Wake().
  absl::StatusOr<bool> AwaitReadOrWake(Duration patience) {
    if (!std::exchange(is_reading_, true)) this->StartRead(&incoming_);
    std::unique_lock lock(mutex_);
    if (!changed_.wait_for(lock, patience, [this] { return read_ || is_woken_; })) {
      return Silence(patience);
    }
    is_woken_ = false;
    return read_.has_value();
  }

  absl::Status AwaitWake(Duration patience) {
    std::unique_lock lock(mutex_);
    if (!changed_.wait_for(lock, patience, [this] { return is_woken_; })) return Silence(patience);
    is_woken_ = false;
    return absl::OkStatus();
  }

  // Any thread, until the handler returns.
  void Wake() { Set(is_woken_, true); }

  std::stop_token cancelled() const { return cancelled_.get_token(); }

  // Each overrides a reaction if `Reactor` has it.
  void OnReadDone(bool ok) { Set(read_, ok); }      // NOLINT(modernize-use-override)
  void OnWriteDone(bool ok) { Set(written_, ok); }  // NOLINT(modernize-use-override)

 private:
  explicit BlockingCall(grpc::CallbackServerContext& context) : context_(context) {}

  static absl::Status Silence(Duration patience) {
    return Error(absl::StatusCode::kDeadlineExceeded, "the call made no progress for ",
                 ToSeconds(patience), " s");
  }

  template <typename Flag>
  void Set(Flag& flag, bool value) {
    const std::lock_guard lock(mutex_);
    flag = value;
    changed_.notify_one();
  }

  void OnCancel() override { cancelled_.request_stop(); }
  void OnDone() override { delete this; }

  grpc::CallbackServerContext& context_;
  std::stop_source cancelled_;
  In incoming_;
  bool is_reading_ = false;

  std::mutex mutex_;  // guards what follows
  std::condition_variable changed_;
  std::optional<bool> read_;
  std::optional<bool> written_;
  bool is_woken_ = false;
};

// Answers a unary call with the result of `work`, which runs on `threads`. Its argument fires if
// the caller goes away. The reactor deletes itself.
inline grpc::ServerUnaryReactor* ReplyAfter(
    WorkQueue& threads, absl::AnyInvocable<absl::Status(const std::stop_token&)> work) {
  struct Call final : grpc::ServerUnaryReactor {
    void OnCancel() override { cancelled.request_stop(); }
    void OnDone() override { delete this; }

    std::stop_source cancelled;
  };
  auto* const call = new Call;
  const bool is_running = threads.Submit([call, work = std::move(work)]() mutable {
    call->Finish(ToGrpc(work(call->cancelled.get_token())));
  });
  if (!is_running) call->Finish(ToGrpc(TooManyCalls()));
  return call;
}

}  // namespace kvrelay
