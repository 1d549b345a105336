#include "decode_service/grpc/generate_call.h"

#include <grpcpp/alarm.h>

#include <algorithm>
#include <deque>
#include <mutex>

#include "common/base/refusals.h"
#include "common/base/status.h"
#include "common/engine/validate.h"
#include "common/server/server_call.h"
#include "decode_service/grpc/generation_proto.h"
#include "decode_service/serving/turn.h"

namespace kvrelay {
namespace {

// Well under the 4 MiB that gRPC clients accept by default.
constexpr size_t kMaxPieceBytes = 1 << 20;
// For a reader to make room for a piece, once the generation has ended.
constexpr std::chrono::seconds kReaderPatience(120);

size_t MaxWireBytes(const ChoiceStep& step) {
  constexpr size_t kEntryBytes = 16;
  return step.text.size() + kEntryBytes * EntriesOf(step);
}

// What the two kinds of call share. OnUpdate() hears of exactly one outcome, whatever goes wrong,
// and only after that may the call finish and be deleted.
template <typename Reactor>
class GenerateCall : public Reactor {
 public:
  GenerateCall(grpc::CallbackServerContext& call, Caller caller)
      : call_(call), caller_(std::move(caller)) {}

  void Start(const GenerateContext& context, const v1::GenerateRequest& proto) {
    if (!proto.resume().empty() && !proto.sampling().has_seed()) {
      return OnUpdate(
          {.outcome = InvalidArgument("resume needs the seed that the stream reported")});
    }
    GenerationRequest request = FromProto(proto, caller_, context.generator.defaults());
    id_ = request.id;
    seed_ = request.sampling.seed;
    const bool is_turn = !proto.session_id().empty();
    auto work = [this, context, &proto, is_turn, request = std::move(request)]() mutable {
      const absl::Status status = is_turn ? TakeTurn(context, proto, std::move(request))
                                          : Generate(context, proto, std::move(request));
      if (is_turn || !status.ok()) OnUpdate({.outcome = status});
    };
    if (!(is_turn ? context.session_work : context.text_work)
             .Submit(std::move(work), caller_.tenant)) {
      OnUpdate({.outcome = TooManyCalls()});
    }
  }

 protected:
  // Checks a request that has its prompt, before it starts.
  virtual absl::Status Validate(const Generator&, const GenerationRequest&) const {
    return absl::OkStatus();
  }
  virtual void OnUpdate(const GenerationUpdate& update) = 0;

  // Sets all that both kinds of response have, but the choices.
  template <typename Response>
  void Describe(const GenerationUpdate& update, Response& response) const {
    response.set_request_id(id_);
    response.set_seed(seed_);
    *response.mutable_usage() = ToProto(update.usage);
    *response.mutable_timing() = ToProto(update.timing);
  }

  void OnCancel() final { cancel_.request_stop(); }
  int64_t session_revision() const { return session_revision_; }
  grpc::CallbackServerContext& call() const { return call_; }

 private:
  absl::Status Generate(const GenerateContext& context, const v1::GenerateRequest& proto,
                        GenerationRequest request) {
    if (cancel_.stop_requested()) return CallerCancelled();
    KVRELAY_RETURN_IF_ERROR(context.encoder.SetPrompt(proto, request));
    KVRELAY_RETURN_IF_ERROR(Validate(context.generator, request));
    const auto sink = [this](const GenerationUpdate& update) { OnUpdate(update); };
    return context.generator.Start(std::move(request), sink, cancel_.get_token());
  }

  // Blocks until the session has the turn, so that a status of OK means that it does.
  absl::Status TakeTurn(const GenerateContext& context, const v1::GenerateRequest& proto,
                        GenerationRequest request) {
    const std::stop_token cancel = cancel_.get_token();
    absl::StatusOr<Turn> turn =
        Turn::Begin(context.sessions, context.encoder, caller_, proto, request, cancel);
    if (!turn.ok()) {
      const bool has_all = !proto.resume().empty() &&
                           std::ranges::all_of(proto.resume(), &v1::ResumedChoice::finished);
      return absl::IsAlreadyExists(turn.status()) && has_all ? absl::OkStatus() : turn.status();
    }
    KVRELAY_RETURN_IF_ERROR(Validate(context.generator, request));
    session_revision_ = turn->revision();
    TurnOutput output;
    if (!request.resumed.empty()) output.tokens = request.resumed.front().tokens;
    const auto on_steps = [&](const GenerationUpdate& update) {
      for (const ChoiceStep& step : update.steps) {
        output.tokens.push_back(step.token);
        output.text += step.text;
      }
      OnUpdate(update);
    };
    KVRELAY_ASSIGN_OR_RETURN(const GenerationUpdate last,
                             context.generator.Run(std::move(request), cancel, on_steps));
    output.text.insert(0, last.resumed_text);
    return turn->Commit(*last.kept, output, cancel).status();
  }

  void OnDone() final { delete this; }

  grpc::CallbackServerContext& call_;
  const Caller caller_;
  std::string id_;
  uint64_t seed_ = 0;
  int64_t session_revision_ = 0;
  std::stop_source cancel_;
};

class UnaryCall final : public GenerateCall<grpc::ServerUnaryReactor> {
 public:
  UnaryCall(grpc::CallbackServerContext& call, Caller caller, v1::GenerateResponse& response)
      : GenerateCall(call, std::move(caller)), response_(response) {}

 private:
  absl::Status Validate(const Generator& generator,
                        const GenerationRequest& request) const override {
    KVRELAY_RETURN_IF_ERROR(generator.Validate(request));
    return generator.ValidateWholeReply({&request, 1});
  }

  void OnUpdate(const GenerationUpdate& update) override {
    if (!update.steps.empty() && fit_.ok()) Add(update);
    if (!update.outcome) return;
    const absl::Status outcome = fit_.ok() ? *update.outcome : fit_;
    if (outcome.ok()) choices_.MoveTo(response_);
    Finish(Conclude(call(), outcome));
  }

  void Add(const GenerationUpdate& update) {
    Describe(update, response_);
    for (const ChoiceStep& step : update.steps) {
      choices_.Add(step);
      num_entries_ += EntriesOf(step);
    }
    fit_ = ValidateReplySize(num_entries_);
    if (!fit_.ok()) OnCancel();
  }

  v1::GenerateResponse& response_;
  EncodedChoices choices_;
  int64_t num_entries_ = 0;
  absl::Status fit_;
};

// Cancels a call after a while, unless this has gone by then.
class Fuse {
 public:
  Fuse(grpc::CallbackServerContext& call, Duration delay) {
    target_->call = &call;
    alarm_.Set(std::chrono::system_clock::now() + delay, [target = target_](bool is_due) {
      if (!is_due) return;
      const std::lock_guard lock(target->mutex);
      if (target->call) target->call->TryCancel();
    });
  }

  ~Fuse() {
    const std::lock_guard lock(target_->mutex);
    target_->call = nullptr;
  }

 private:
  struct Target {
    std::recursive_mutex mutex;  // gRPC may react to the cancellation at once
    grpc::CallbackServerContext* call;
  };

  const std::shared_ptr<Target> target_ = std::make_shared<Target>();
  grpc::Alarm alarm_;
};

// While a write is in flight, updates gather in the next message, so a slow reader never holds up
// the engine. A long backlog becomes several messages, and past kMaxUnreadBytes it ends the call.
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
    if (outcome_) fuse_.emplace(call(), kReaderPatience);
  }

  void Add(const GenerationUpdate& update) {
    if (backlog_bytes_ > kMaxUnreadBytes) {
      is_too_slow_ = true;
      return OnCancel();
    }
    if (backlog_.empty() || backlog_.back().size_bytes > kMaxPieceBytes) backlog_.emplace_back();
    Piece& piece = backlog_.back();
    Describe(update, piece.response);
    piece.response.set_session_revision(session_revision());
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
      if (outcome_) fuse_.emplace(call(), kReaderPatience);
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
  std::optional<Fuse> fuse_;
  bool is_writing_ = false;
  bool is_broken_ = false;
  bool is_too_slow_ = false;
};

}  // namespace

grpc::ServerUnaryReactor* StartUnaryGenerate(const GenerateContext& context,
                                             grpc::CallbackServerContext& call,
                                             const v1::GenerateRequest& request,
                                             v1::GenerateResponse& response) {
  return IfAdmitted(context.gate, CallGate::kClient, call,
                    [&](Caller caller) -> grpc::ServerUnaryReactor* {
                      auto* const reactor = new UnaryCall(call, std::move(caller), response);
                      reactor->Start(context, request);
                      return reactor;
                    });
}

StreamReactor* StartStreamingGenerate(const GenerateContext& context,
                                      grpc::CallbackServerContext& call,
                                      const v1::GenerateRequest& request) {
  return IfAdmitted(context.gate, CallGate::kClient, call, [&](Caller caller) -> StreamReactor* {
    auto* const reactor = new StreamingCall(call, std::move(caller));
    reactor->Start(context, request);
    return reactor;
  });
}

}  // namespace kvrelay
