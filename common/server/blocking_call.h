// Streaming gRPC calls with blocking reads and writes, so that a handler is straight-line code on a
// thread of its own.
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
#include "common/base/refusals.h"
#include "common/base/status.h"
#include "common/base/work_queue.h"
#include "common/server/server_call.h"

namespace kvrelay {

// `Reactor` is a gRPC server reactor that reads `In`, writes `Out` or does both. Once a method has
// failed, the handler must return.
template <typename Reactor, typename In, typename Out>
class BlockingCall final : public Reactor {
 public:
  using Handler = absl::AnyInvocable<absl::Status(BlockingCall&)>;

  // Admits the call and runs `handler` on `threads`. Its result becomes the call's status. In a
  // client's call, every wait fails once CallGate::CutOff() has been called. The reactor deletes
  // itself.
  static Reactor* Start(const CallGate& gate, CallGate::Audience audience,
                        grpc::CallbackServerContext& context, WorkQueue& threads, Handler handler) {
    return IfAdmitted(gate, audience, context, [&](Caller caller) -> Reactor* {
      auto* const call =
          new BlockingCall(context, std::move(caller),
                           audience == CallGate::kClient ? gate.cut_off() : std::stop_token());
      auto task = [call, handler = std::move(handler)]() mutable {
        call->Finish(Conclude(call->context_, handler(*call)));
      };
      if (!threads.Submit(std::move(task), call->caller_.tenant))
        call->Finish(Conclude(context, TooManyCalls()));
      return call;
    });
  }

  const Caller& caller() const { return caller_; }

  absl::Status Write(const Out& message, Duration timeout) {
    this->StartWrite(&message);
    std::unique_lock lock(mutex_);
    const auto is_done = [this] { return written_.has_value(); };
    const bool is_late = !changed_.wait_for(lock, cut_off_, timeout, is_done);
    if (is_late) {
      // gRPC refers to the message until the write completes, and cancelling completes it.
      lock.unlock();
      context_.TryCancel();
      lock.lock();
      changed_.wait(lock, is_done);
    }
    if (*std::exchange(written_, std::nullopt) && !is_late) return absl::OkStatus();
    return is_late ? WaitFailure(timeout) : CallerCancelled();
  }

  // Reads the next message. Returns false once the caller has closed its side.
  absl::StatusOr<bool> Read(In& message, Duration timeout) {
    while (true) {
      KVRELAY_ASSIGN_OR_RETURN(const bool is_readable, AwaitReadOrWake(timeout));
      if (is_readable) break;
    }
    const std::lock_guard lock(mutex_);
    if (!*read_) {
      if (context_.IsCancelled()) return CallerCancelled();
      return false;
    }
    message.Swap(&incoming_);
    read_.reset();
    is_reading_ = false;
    return true;
  }

  // Returns true when Read() will not block, and false after a Wake().
  absl::StatusOr<bool> AwaitReadOrWake(Duration timeout) {
    if (!std::exchange(is_reading_, true)) this->StartRead(&incoming_);
    std::unique_lock lock(mutex_);
    if (!changed_.wait_for(lock, cut_off_, timeout, [this] { return read_ || is_woken_; })) {
      return WaitFailure(timeout);
    }
    is_woken_ = false;
    return read_.has_value();
  }

  absl::Status AwaitWake(Duration timeout) {
    std::unique_lock lock(mutex_);
    if (!changed_.wait_for(lock, cut_off_, timeout, [this] { return is_woken_; }))
      return WaitFailure(timeout);
    is_woken_ = false;
    return absl::OkStatus();
  }

  // Ends the current or the next wait for a wake-up. Any thread may call it until the handler
  // returns.
  void Wake() { Set(is_woken_, true); }

  std::stop_token cancelled() const { return cancelled_.get_token(); }

  // Each of these overrides a reaction if `Reactor` has it.
  void OnReadDone(bool ok) { Set(read_, ok); }      // NOLINT(modernize-use-override)
  void OnWriteDone(bool ok) { Set(written_, ok); }  // NOLINT(modernize-use-override)

 private:
  BlockingCall(grpc::CallbackServerContext& context, Caller caller, std::stop_token cut_off)
      : context_(context), caller_(std::move(caller)), cut_off_(std::move(cut_off)) {}

  absl::Status WaitFailure(Duration timeout) const {
    if (cut_off_.stop_requested()) return ShuttingDown();
    return Error(absl::StatusCode::kDeadlineExceeded, "the call made no progress for ",
                 ToSeconds(timeout), " s");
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
  const Caller caller_;
  const std::stop_token cut_off_;
  std::stop_source cancelled_;
  In incoming_;
  bool is_reading_ = false;

  std::mutex mutex_;  // Guards the members below.
  std::condition_variable_any changed_;
  std::optional<bool> read_;
  std::optional<bool> written_;
  bool is_woken_ = false;
};

}  // namespace kvrelay
