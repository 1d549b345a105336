#include "decode_service/grpc/interaction.h"

#include <future>
#include <mutex>

#include "common/engine/validate.h"
#include "common/server/blocking_call.h"
#include "decode_service/grpc/generation_proto.h"
#include "decode_service/serving/interaction_output.h"
#include "decode_service/serving/turn.h"

namespace kvrelay {
namespace {

using Call = BlockingCall<InteractReactor, v1::InteractRequest, v1::InteractResponse>;

// For a caller to read, or to run a tool. Meanwhile the KV lies on the shelf, in nobody's way.
constexpr std::chrono::minutes kPatience(10);

// One generation, from the prompt or from an injection. It has ended when this has gone.
class Stretch {
 public:
  explicit Stretch(Call& call)
      : call_(call), on_cancel_(call.cancelled(), [this] { cancel_.request_stop(); }) {}

  ~Stretch() {
    cancel_.request_stop();
    if (ended_.valid()) ended_.wait();
  }

  absl::Status Start(const Generator& generator, GenerationRequest request) {
    request.finish_early = finish_.get_token();
    std::promise<void> promise;
    std::future<void> ended = promise.get_future();
    auto sink = [this, promise = std::move(promise)](const GenerationUpdate& update) mutable {
      Add(update);
      if (update.outcome) promise.set_value();
    };
    KVRELAY_RETURN_IF_ERROR(
        generator.Start(std::move(request), std::move(sink), cancel_.get_token()));
    ended_ = std::move(ended);
    return absl::OkStatus();
  }

  // Waits for its end, which comes after its next token if `is_early`.
  void Await(bool is_early) {
    if (is_early) finish_.request_stop();
    ended_.wait();
  }

  // With the steps since the last call, up to `max_steps`. Only the last of all has the outcome.
  GenerationUpdate Take(size_t max_steps) {
    const std::lock_guard lock(mutex_);
    GenerationUpdate update{{}, latest_.usage, latest_.timing};
    std::vector<ChoiceStep>& steps = latest_.steps;
    const auto end = steps.begin() + std::min(max_steps, steps.size());
    update.steps.assign(std::make_move_iterator(steps.begin()), std::make_move_iterator(end));
    steps.erase(steps.begin(), end);
    if (steps.empty()) update.outcome = latest_.outcome;
    return update;
  }

  // Valid once it has ended well.
  const Snapshot& snapshot() const { return latest_.kept->snapshot; }

 private:
  void Add(const GenerationUpdate& update) {
    const std::lock_guard lock(mutex_);
    latest_.steps.insert(latest_.steps.end(), update.steps.begin(), update.steps.end());
    latest_ = {std::move(latest_.steps), update.usage, update.timing, update.outcome, update.kept};
    if (update.kept) update.kept->pages.reset();  // the caller may take its time
    call_.Wake();
  }

  Call& call_;
  std::stop_source finish_;
  std::stop_source cancel_;
  const std::stop_callback<std::function<void()>> on_cancel_;
  std::future<void> ended_;
  std::mutex mutex_;
  GenerationUpdate latest_;
};

class Interaction {
 public:
  Interaction(const GenerateContext& context, Call& call) : context_(context), call_(call) {}

  absl::Status Run() {
    KVRELAY_RETURN_IF_ERROR(Begin());
    v1::InteractRequest message;
    for (bool is_open = true; is_open;) {
      KVRELAY_ASSIGN_OR_RETURN(const bool is_readable, call_.AwaitReadOrWake(kPatience));
      KVRELAY_RETURN_IF_ERROR(Forward().status());
      if (!is_readable) continue;
      KVRELAY_ASSIGN_OR_RETURN(is_open, call_.Read(message, kPatience));
      if (is_open) KVRELAY_RETURN_IF_ERROR(Inject(message.inject()));
    }
    while (true) {
      KVRELAY_ASSIGN_OR_RETURN(const bool has_ended, Forward());
      if (has_ended) return Commit();
      KVRELAY_RETURN_IF_ERROR(call_.AwaitWake(kPatience));
    }
  }

 private:
  absl::Status Begin() {
    v1::InteractRequest message;
    KVRELAY_RETURN_IF_ERROR(call_.Read(message, context_.stall_timeout).status());
    if (!message.has_start()) return InvalidArgument("an interaction must begin with `start`");
    const v1::GenerateRequest& proto = message.start();
    if (proto.has_window()) {
      return InvalidArgument(
          "an interaction takes no window: what that drops, an injection may need");
    }
    if (!proto.resume().empty()) return InvalidArgument("an interaction cannot resume");
    request_ = FromProto(proto, call_.caller(), context_.generator.defaults());
    request_.keeps_kv = true;
    if (proto.session_id().empty()) {
      KVRELAY_RETURN_IF_ERROR(context_.encoder.SetPrompt(proto, request_));
    } else {
      KVRELAY_ASSIGN_OR_RETURN(
          Turn turn, Turn::Begin(context_.sessions, context_.encoder, call_.caller(), proto,
                                 request_, call_.cancelled()));
      turn_.emplace(std::move(turn));
    }
    output_.emplace(context_.encoder.tokenizer(), request_.skip_special_tokens);
    return stretch_.emplace(call_).Start(context_.generator, request_);
  }

  // Sends what has been generated. Returns whether that was all.
  absl::StatusOr<bool> Forward() {
    constexpr size_t kMaxPieceSteps = 1024;
    while (true) {
      const GenerationUpdate update = stretch_->Take(kMaxPieceSteps);
      if (update.outcome) KVRELAY_RETURN_IF_ERROR(*update.outcome);
      if (update.steps.empty()) return update.outcome.has_value();
      v1::InteractResponse response;
      for (const ChoiceStep& step : update.steps) {
        output_->AddGenerated(step.token, step.text);
        AppendStep(step, *response.mutable_piece()->mutable_choices());
      }
      if (!first_) first_ = {{}, update.usage, update.timing};
      KVRELAY_RETURN_IF_ERROR(Send(response, update.timing));
    }
  }

  // The usage and the time to the first token are the prompt's, whatever has been injected since.
  absl::Status Send(v1::InteractResponse& response, const Timing& latest) {
    GenerationUpdate& totals = *first_;
    totals.usage.num_completion_tokens = output_->num_generated();
    totals.timing.total = Clock::now() - request_.arrival;
    totals.timing.decode_tokens_per_s = latest.decode_tokens_per_s;
    v1::GenerateStreamResponse& piece = *response.mutable_piece();
    piece.set_request_id(request_.id);
    if (turn_) piece.set_session_revision(turn_->revision());
    piece.set_seed(request_.sampling.seed);
    *piece.mutable_usage() = ToProto(totals.usage);
    *piece.mutable_timing() = ToProto(totals.timing);
    return call_.Write(response, kPatience);
  }

  absl::Status Inject(const v1::Injection& injection) {
    KVRELAY_ASSIGN_OR_RETURN(const InteractionOutput::Cut cut, CutOf(injection));
    const std::string text = cut.loose_text + injection.text();
    KVRELAY_ASSIGN_OR_RETURN(std::vector<Token> tokens,
                             context_.encoder.EncodeText(text, /*add_special_tokens=*/false,
                                                         PromptLength::kWithinContext));
    tokens.insert(tokens.end(), injection.token_ids().ids().begin(),
                  injection.token_ids().ids().end());
    KVRELAY_RETURN_IF_ERROR(
        ValidateTokens("the injection", tokens, context_.sessions.engine().limits().vocab_size));
    stretch_->Await(/*is_early=*/true);
    KVRELAY_RETURN_IF_ERROR(*stretch_->Take(SIZE_MAX).outcome);

    v1::InteractResponse response;
    v1::Injected& injected = *response.mutable_injected();
    injected.set_token_position(cut.num_tokens);
    injected.set_text_offset(cut.num_bytes);
    injected.mutable_token_ids()->Add(tokens.begin(), tokens.end());
    injected.set_text(output_->Inject(cut, tokens));
    KVRELAY_RETURN_IF_ERROR(call_.Write(response, kPatience));
    return Resume(cut.num_tokens);
  }

  absl::StatusOr<InteractionOutput::Cut> CutOf(const v1::Injection& injection) const {
    if (injection.has_text_offset()) return output_->CutAtByte(injection.text_offset());
    if (injection.has_token_position()) return output_->CutAtToken(injection.token_position());
    return InvalidArgument("after `start`, each message must be an `inject` with a place");
  }

  // Goes on from the output as it now is, whose first `num_kept` tokens have their KV.
  absl::Status Resume(int num_kept) {
    GenerationRequest next = request_;
    next.arrival = Clock::now();
    next.num_history_tokens = std::ssize(request_.prompt) + num_kept;
    // Cut by hand, since Provenance::Truncate() would also close a gap before the output.
    const auto history = std::make_shared<Snapshot>(stretch_->snapshot());
    history->tokens.resize(next.num_history_tokens);
    next.history = history;
    next.prompt.insert(next.prompt.end(), output_->tokens().begin(), output_->tokens().end());
    next.num_earlier_output_tokens = std::ssize(output_->tokens());
    StopParams& stop = next.stop;
    stop.min_tokens = std::max(0, stop.min_tokens - output_->num_generated());
    const int num_left = stop.max_tokens - output_->num_generated();
    next.samples = num_left > 0;
    stop.max_tokens = std::max(1, num_left);
    if (!next.samples) {
      v1::InteractResponse response;
      response.mutable_piece()->add_choices()->set_finish_reason(v1::FINISH_REASON_LENGTH);
      KVRELAY_RETURN_IF_ERROR(Send(response, first_->timing));
    }
    return stretch_.emplace(call_).Start(context_.generator, std::move(next));
  }

  absl::Status Commit() {
    if (!turn_) return absl::OkStatus();
    const Session draft{.snapshot = std::make_shared<Snapshot>(stretch_->snapshot()),
                        .tenant = request_.tenant};
    KVRELAY_ASSIGN_OR_RETURN(
        const std::shared_ptr<KeptSequence> kept,
        context_.sessions.Load(draft, call_.cancelled(), std::nullopt, request_.urgency));
    return turn_->Commit(*kept, {output_->tokens(), output_->text()}, call_.cancelled()).status();
  }

  const GenerateContext context_;
  Call& call_;
  GenerationRequest request_;
  std::optional<Turn> turn_;
  std::optional<InteractionOutput> output_;
  std::optional<GenerationUpdate> first_;
  std::optional<Stretch> stretch_;
};

}  // namespace

InteractReactor* StartInteraction(const GenerateContext& context,
                                  grpc::CallbackServerContext& call) {
  return Call::Start(context.gate, CallGate::kClient, call, context.interactions,
                     [context](Call& started) { return Interaction(context, started).Run(); });
}

}  // namespace kvrelay
