#include "decode_service/grpc/generate_call.h"

#include <grpcpp/alarm.h>

#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "common/base/refusals.h"
#include "common/base/status.h"
#include "common/server/server_call.h"
#include "decode_service/grpc/generation_proto.h"
#include "decode_service/serving/reply_limits.h"

namespace kvrelay {
namespace {

// Well under the 4 MiB that gRPC clients accept by default.
constexpr size_t kMaxPieceBytes = 1 << 20;
// How long a reader may take to make room for a piece, once the generation has ended.
constexpr std::chrono::seconds kReaderTimeout(120);

size_t MaxWireBytes(const ChoiceStep& step) {
  constexpr size_t kEntryBytes = 16;
  size_t size_bytes = step.text.size() + step.reasoning.size() + kEntryBytes * EntriesOf(step);
  for (const ToolCallDelta& piece : step.tool_calls) {
    size_bytes += kEntryBytes + piece.id.size() + piece.name.size() + piece.arguments.size();
  }
  return size_bytes;
}

// What the two kinds of call share. OnUpdate() hears of exactly one outcome, whatever goes wrong,
// and only after that may the call finish and be deleted.
template <typename Reactor>
class GenerateCall : public Reactor {
 public:
  GenerateCall(grpc::CallbackServerContext& call, Caller caller)
      : call_(call), caller_(std::move(caller)) {}

  void Start(Serving& serving, const v1::GenerateRequest& proto, Delivery delivery) {
    auto work = [this, &serving, &proto, delivery, arrival = Clock::now()] {
      // These are copies, as the call may be deleted before Generate() returns.
      absl::StatusOr<GenerateRequest> request = FromProto(proto);
      if (!request.ok()) return OnUpdate({.outcome = request.status()});
      request->params.arrival = arrival;
      const Caller caller = caller_;
      serving.inference().Generate(
          caller, *request, delivery, [this](const GenerationUpdate& update) { OnUpdate(update); },
          cancel_.get_token());
    };
    WorkQueue& threads =
        proto.session_id().empty() ? serving.text_threads() : serving.session_threads();
    if (!threads.Submit(std::move(work), caller_.tenant)) OnUpdate({.outcome = TooManyCalls()});
  }

 protected:
  virtual void OnUpdate(const GenerationUpdate& update) = 0;

  void OnCancel() final { cancel_.request_stop(); }
  grpc::CallbackServerContext& call() const { return call_; }

 private:
  void OnDone() final { delete this; }

  grpc::CallbackServerContext& call_;
  const Caller caller_;
  std::stop_source cancel_;
};

class UnaryCall final : public GenerateCall<grpc::ServerUnaryReactor> {
 public:
  UnaryCall(grpc::CallbackServerContext& call, Caller caller, v1::GenerateResponse& response)
      : GenerateCall(call, std::move(caller)), response_(response) {}

 private:
  void OnUpdate(const GenerationUpdate& update) override {
    if (!update.steps.empty() && size_check_.ok()) Add(update);
    if (!update.outcome) return;
    const absl::Status outcome = size_check_.ok() ? *update.outcome : size_check_;
    if (outcome.ok()) choices_.MoveTo(response_);
    Finish(Conclude(call(), outcome));
  }

  void Add(const GenerationUpdate& update) {
    SetAllButChoices(update, response_);
    for (const ChoiceStep& step : update.steps) {
      choices_.Add(step);
      num_entries_ += EntriesOf(step);
    }
    size_check_ = ValidateReplySize(num_entries_);
    if (!size_check_.ok()) OnCancel();
  }

  v1::GenerateResponse& response_;
  EncodedChoices choices_;
  int64_t num_entries_ = 0;
  absl::Status size_check_;
};

// Cancels a call after a delay, unless the timer has been destroyed by then.
class CancelTimer {
 public:
  CancelTimer(grpc::CallbackServerContext& call, Duration delay) {
    target_->call = &call;
    alarm_.Set(std::chrono::system_clock::now() + delay, [target = target_](bool is_due) {
      if (!is_due) return;
      const std::lock_guard lock(target->mutex);
      if (target->call) target->call->TryCancel();
    });
  }

  ~CancelTimer() {
    const std::lock_guard lock(target_->mutex);
    target_->call = nullptr;
  }

 private:
  struct Target {
    std::recursive_mutex mutex;  // gRPC may react to the cancellation at once.
    grpc::CallbackServerContext* call;
  };

  const std::shared_ptr<Target> target_ = std::make_shared<Target>();
  grpc::Alarm alarm_;
};

// While a write is in flight, updates gather in the next message, so a slow reader never holds up
// the output thread. A long backlog becomes several messages, and past kMaxUnreadBytes it ends the
// call.
class StreamingCall final : public GenerateCall<StreamReactor> {
 public:
  using GenerateCall::GenerateCall;

 private:
  struct Piece {
    v1::GenerateStreamResponse response;
    EncodedChoices choices;
    size_t size_bytes = 0;
  };

  void OnUpdate(const GenerationUpdate& update) override {
    std::unique_lock lock(mutex_);
    if (!update.steps.empty() && !is_too_slow_) Add(update);
    if (update.outcome) outcome_ = is_too_slow_ ? ReaderTooSlow() : *update.outcome;
    if (!is_writing_) return Proceed(std::move(lock));
    if (outcome_) timer_.emplace(call(), kReaderTimeout);
  }

  void Add(const GenerationUpdate& update) {
    if (backlog_bytes_ > kMaxUnreadBytes) {
      is_too_slow_ = true;
      return OnCancel();
    }
    if (backlog_.empty() || backlog_.back().size_bytes > kMaxPieceBytes) backlog_.emplace_back();
    Piece& piece = backlog_.back();
    SetAllButChoices(update, piece.response);
    for (const ChoiceStep& step : update.steps) {
      piece.choices.Add(step);
      piece.size_bytes += MaxWireBytes(step);
      backlog_bytes_ += MaxWireBytes(step);
    }
  }

  void OnWriteDone(bool ok) override {
    if (!ok) OnCancel();
    std::unique_lock lock(mutex_);
    is_broken_ = !ok;
    Proceed(std::move(lock));
  }

  // gRPC is called without the lock, as it may react, or delete this call, at once.
  void Proceed(std::unique_lock<std::mutex> lock) {
    is_writing_ = !is_broken_ && !backlog_.empty();
    if (is_writing_) {
      Piece& piece = backlog_.front();
      in_flight_ = std::move(piece.response);
      piece.choices.MoveTo(in_flight_);
      backlog_bytes_ -= piece.size_bytes;
      backlog_.pop_front();
      if (outcome_) timer_.emplace(call(), kReaderTimeout);
      lock.unlock();
      StartWrite(&in_flight_);
    } else if (outcome_) {
      const grpc::Status status =
          is_broken_ ? grpc::Status::CANCELLED : Conclude(call(), *outcome_);
      lock.unlock();
      Finish(status);
    }
  }

  std::mutex mutex_;
  v1::GenerateStreamResponse in_flight_;
  std::deque<Piece> backlog_;
  size_t backlog_bytes_ = 0;
  std::optional<absl::Status> outcome_;
  std::optional<CancelTimer> timer_;
  bool is_writing_ = false;
  bool is_broken_ = false;
  bool is_too_slow_ = false;
};

}  // namespace

grpc::ServerUnaryReactor* StartUnaryGenerate(Serving& serving, const CallGate& gate,
                                             grpc::CallbackServerContext& call,
                                             const v1::GenerateRequest& request,
                                             v1::GenerateResponse& response) {
  return IfAdmitted(gate, CallGate::kClient, call, [&](Caller caller) -> grpc::ServerUnaryReactor* {
    auto* const reactor = new UnaryCall(call, std::move(caller), response);
    reactor->Start(serving, request, Delivery::kWhole);
    return reactor;
  });
}

StreamReactor* StartStreamingGenerate(Serving& serving, const CallGate& gate,
                                      grpc::CallbackServerContext& call,
                                      const v1::GenerateRequest& request) {
  return IfAdmitted(gate, CallGate::kClient, call, [&](Caller caller) -> StreamReactor* {
    auto* const reactor = new StreamingCall(call, std::move(caller));
    reactor->Start(serving, request, Delivery::kStreamed);
    return reactor;
  });
}

}  // namespace kvrelay
