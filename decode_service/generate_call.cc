#include "decode_service/generate_call.h"

#include <deque>
#include <mutex>

#include "common/base/status.h"
#include "common/rpc/convert.h"
#include "decode_service/generation_proto.h"
#include "decode_service/turn.h"

namespace kvrelay {
namespace {

// Well under the 4 MiB that gRPC clients accept by default.
constexpr size_t kMaxPieceBytes = 1 << 20;

size_t MaxWireBytes(const ChoiceStep& step) {
  constexpr size_t kTokenBytes = 16;
  return step.text.size() + kTokenBytes * (step.logprobs ? 2 + step.logprobs->top.size() : 1);
}

// What the two kinds of call share. OnUpdate() hears of exactly one outcome, whatever goes wrong,
// and only after that may the call finish and be deleted.
template <typename Reactor>
class GenerateCall : public Reactor {
 public:
  void Start(const GenerateContext& context, const v1::GenerateRequest& proto) {
    GenerationRequest request = FromProto(proto);
    request.traceparent = context.traceparent;
    id_ = request.id;
    seed_ = request.sampling.seed;
    const bool is_turn = !proto.session_id().empty();
    auto work = [this, context, &proto, is_turn, request = std::move(request)]() mutable {
      const absl::Status status = is_turn ? TakeTurn(context, proto, std::move(request))
                                          : Generate(context, proto, std::move(request));
      if (is_turn || !status.ok()) OnUpdate({.outcome = status});
    };
    if (!(is_turn ? context.session_work : context.text_work).Submit(std::move(work))) {
      OnUpdate({.outcome = TooManyCalls()});
    }
  }

 protected:
  virtual void OnUpdate(const GenerationUpdate& update) = 0;

  template <typename Response>
  void Merge(const GenerationUpdate& update, Response& response) const {
    response.set_request_id(id_);
    response.set_seed(seed_);
    for (const ChoiceStep& step : update.steps) AppendStep(step, *response.mutable_choices());
    *response.mutable_usage() = ToProto(update.usage);
    *response.mutable_timing() = ToProto(update.timing);
  }

  void OnCancel() final { cancel_.request_stop(); }

 private:
  absl::Status Generate(const GenerateContext& context, const v1::GenerateRequest& proto,
                        GenerationRequest request) {
    if (cancel_.stop_requested()) return absl::CancelledError("the caller cancelled");
    KVRELAY_RETURN_IF_ERROR(context.encoder.SetPrompt(proto, request));
    const auto sink = [this](const GenerationUpdate& update) { OnUpdate(update); };
    return context.generator.Start(std::move(request), sink, cancel_.get_token());
  }

  // Blocks until the session has the turn, so that a status of OK means that it does.
  absl::Status TakeTurn(const GenerateContext& context, const v1::GenerateRequest& proto,
                        GenerationRequest request) {
    const std::stop_token cancel = cancel_.get_token();
    KVRELAY_ASSIGN_OR_RETURN(
        Turn turn, Turn::Begin(context.sessions, context.encoder, proto, request, cancel));
    std::string answer;
    const auto on_steps = [&](const GenerationUpdate& update) {
      for (const ChoiceStep& step : update.steps) answer += step.text;
      OnUpdate(update);
    };
    KVRELAY_ASSIGN_OR_RETURN(const GenerationUpdate last,
                             context.generator.Run(std::move(request), cancel, on_steps));
    return turn.Commit(*last.kept, answer, cancel).status();
  }

  void OnDone() final { delete this; }

  std::string id_;
  uint64_t seed_ = 0;
  std::stop_source cancel_;
};

class UnaryCall final : public GenerateCall<grpc::ServerUnaryReactor> {
 public:
  explicit UnaryCall(v1::GenerateResponse& response) : response_(response) {}

 private:
  void OnUpdate(const GenerationUpdate& update) override {
    if (!update.steps.empty()) Merge(update, response_);
    if (update.outcome) Finish(ToGrpc(*update.outcome));
  }

  v1::GenerateResponse& response_;
};

// While a write is in flight, updates gather in the next message, so a slow reader never holds up
// the engine, and costs no more memory than the unary call would. A long backlog becomes several.
class StreamingCall final
    : public GenerateCall<grpc::ServerWriteReactor<v1::GenerateStreamResponse>> {
 private:
  void OnUpdate(const GenerationUpdate& update) override {
    std::unique_lock lock(mutex_);
    if (!update.steps.empty()) {
      if (backlog_.empty() || last_piece_bytes_ > kMaxPieceBytes) {
        backlog_.emplace_back();
        last_piece_bytes_ = 0;
      }
      Merge(update, backlog_.back());
      for (const ChoiceStep& step : update.steps) last_piece_bytes_ += MaxWireBytes(step);
    }
    outcome_ = update.outcome;
    if (!is_writing_) Proceed(std::move(lock));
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
      in_flight_ = std::move(backlog_.front());
      backlog_.pop_front();
      lock.unlock();
      StartWrite(&in_flight_);
    } else if (outcome_) {
      const grpc::Status status = is_broken_ ? grpc::Status::CANCELLED : ToGrpc(*outcome_);
      lock.unlock();
      Finish(status);
    }
  }

  std::mutex mutex_;
  v1::GenerateStreamResponse in_flight_;
  std::deque<v1::GenerateStreamResponse> backlog_;
  size_t last_piece_bytes_ = 0;
  std::optional<absl::Status> outcome_;
  bool is_writing_ = false;
  bool is_broken_ = false;
};

}  // namespace

grpc::ServerUnaryReactor* StartUnaryGenerate(const GenerateContext& context,
                                             const v1::GenerateRequest& request,
                                             v1::GenerateResponse& response) {
  auto* const call = new UnaryCall(response);
  call->Start(context, request);
  return call;
}

grpc::ServerWriteReactor<v1::GenerateStreamResponse>* StartStreamingGenerate(
    const GenerateContext& context, const v1::GenerateRequest& request) {
  auto* const call = new StreamingCall();
  call->Start(context, request);
  return call;
}

}  // namespace kvrelay
