// Each injection ends the running generation, and starts the next from a prefix of its snapshot.
// While the caller thinks, the KV is idle session KV, which the engine may reclaim.
#include "decode_service/serving/interaction.h"

#include <algorithm>
#include <functional>
#include <future>
#include <iterator>
#include <memory>
#include <mutex>
#include <utility>

#include "common/base/status.h"
#include "common/engine/validate.h"
#include "decode_service/serving/generator.h"
#include "decode_service/serving/interaction_output.h"
#include "decode_service/serving/turn.h"

namespace kvrelay {
namespace {

// One generation of an interaction, from the prompt or from an injection. It holds the output until
// the interaction's thread takes it. The destructor cancels the generation and waits for its end.
class OutputSegment {
 public:
  OutputSegment(Generator& generator, InteractionChannel& channel, const std::stop_token& cancel)
      : generator_(generator),
        channel_(channel),
        on_cancel_(cancel, [this] { cancel_.request_stop(); }) {}

  ~OutputSegment() {
    cancel_.request_stop();
    if (ended_.valid()) ended_.wait();
  }

  absl::Status Start(Generation generation) {
    std::promise<void> promise;
    std::future<void> ended = promise.get_future();
    auto sink = [this, promise = std::move(promise)](GenerationUpdate update) mutable {
      const bool is_last = update.outcome.has_value();
      Add(std::move(update));
      if (is_last) promise.set_value();
    };
    KVRELAY_ASSIGN_OR_RETURN(
        handle_, generator_.Start(std::move(generation), std::move(sink), cancel_.get_token()));
    ended_ = std::move(ended);
    return absl::OkStatus();
  }

  // Ends the generation after its next token, waits for that, and returns its outcome.
  absl::Status FinishEarly() {
    generator_.engine().FinishEarly(handle_);
    ended_.wait();
    return *latest_.outcome;
  }

  // Returns up to `max_steps` of the steps that have not been taken yet. The update has the outcome
  // only if no step is left.
  GenerationUpdate Take(size_t max_steps) {
    const std::lock_guard lock(mutex_);
    GenerationUpdate update{.usage = latest_.usage, .timing = latest_.timing};
    const auto end = steps_.begin() + std::min(max_steps, steps_.size());
    std::move(steps_.begin(), end, std::back_inserter(update.steps));
    steps_.erase(steps_.begin(), end);
    if (steps_.empty()) update.outcome = latest_.outcome;
    return update;
  }

  // Valid once the generation has ended well.
  const Snapshot& snapshot() const { return latest_.kept->snapshot; }

 private:
  void Add(GenerationUpdate update) {
    const std::lock_guard lock(mutex_);
    std::ranges::move(update.steps, std::back_inserter(steps_));
    // The caller may take its time, so the pages must not stay pinned.
    if (update.kept) update.kept->pages.reset();
    latest_ = std::move(update);
    channel_.Wake();
  }

  Generator& generator_;
  InteractionChannel& channel_;
  std::stop_source cancel_;
  const std::stop_callback<std::function<void()>> on_cancel_;
  RequestHandle handle_ = 0;
  std::future<void> ended_;

  std::mutex mutex_;  // Guards what follows, until the generation has ended.
  std::vector<ChoiceStep> steps_;
  GenerationUpdate latest_;
};

class Interaction {
 public:
  Interaction(const PromptEncoder& encoder, Generator& generator, Sessions& sessions,
              Generation generation, InteractionChannel& channel, std::stop_token cancel)
      : encoder_(encoder),
        generator_(generator),
        sessions_(sessions),
        channel_(channel),
        cancel_(std::move(cancel)),
        generation_(std::move(generation)),
        output_(encoder.tokenizer(), generation_.skip_special_tokens) {}

  absl::Status Run(const Caller& caller, const GenerateRequest& request) {
    KVRELAY_RETURN_IF_ERROR(SetInput(caller, request));
    KVRELAY_RETURN_IF_ERROR(StartSegment(generation_));
    while (true) {
      KVRELAY_ASSIGN_OR_RETURN(const bool is_readable, channel_.AwaitReadOrWake());
      KVRELAY_RETURN_IF_ERROR(Forward().status());
      if (!is_readable) continue;
      KVRELAY_ASSIGN_OR_RETURN(const std::optional<Injection> injection, channel_.Read());
      if (!injection) break;
      KVRELAY_RETURN_IF_ERROR(Inject(*injection));
    }
    while (true) {
      KVRELAY_ASSIGN_OR_RETURN(const bool has_ended, Forward());
      if (has_ended) return Commit();
      KVRELAY_RETURN_IF_ERROR(channel_.AwaitWake());
    }
  }

 private:
  absl::Status SetInput(const Caller& caller, const GenerateRequest& request) {
    generation_.request.keep = Keep::kSnapshot;
    if (!request.is_turn()) return SetInputWithoutSession(encoder_, request, generation_.request);
    KVRELAY_ASSIGN_OR_RETURN(
        Turn turn, Turn::Begin(sessions_, encoder_, caller, request, generation_, cancel_));
    turn_.emplace(std::move(turn));
    return absl::OkStatus();
  }

  absl::Status StartSegment(Generation generation) {
    return segment_.emplace(generator_, channel_, cancel_).Start(std::move(generation));
  }

  // Sends what has been generated. Returns whether that was all.
  absl::StatusOr<bool> Forward() {
    constexpr size_t kMaxStepsAtOnce = 1024;
    while (true) {
      GenerationUpdate update = segment_->Take(kMaxStepsAtOnce);
      if (update.outcome) KVRELAY_RETURN_IF_ERROR(*update.outcome);
      if (update.steps.empty()) return update.outcome.has_value();
      for (const ChoiceStep& step : update.steps) output_.AddGenerated(step.token, step.text);
      if (!reported_) reported_ = {.usage = update.usage, .timing = update.timing};
      reported_->timing.decode_tokens_per_s = update.timing.decode_tokens_per_s;
      KVRELAY_RETURN_IF_ERROR(Send(std::move(update.steps)));
    }
  }

  absl::Status Send(std::vector<ChoiceStep> steps) {
    GenerationUpdate update = reported_.value_or(GenerationUpdate());
    update.steps = std::move(steps);
    update.usage.num_completion_tokens = output_.num_generated();
    update.timing.total = Clock::now() - generation_.request.arrival;
    update.request_id = generation_.request.id;
    update.seed = generation_.seed;
    if (turn_) update.session_revision = turn_->revision();
    return channel_.Write(update);
  }

  absl::Status Inject(const Injection& injection) {
    KVRELAY_ASSIGN_OR_RETURN(const InteractionOutput::Cut cut, CutOf(injection));
    KVRELAY_ASSIGN_OR_RETURN(
        std::vector<Token> tokens,
        encoder_.EncodeText(cut.loose_text + injection.text, /*add_special_tokens=*/false,
                            PromptLength::kWithinContext));
    tokens.insert(tokens.end(), injection.tokens.begin(), injection.tokens.end());
    KVRELAY_RETURN_IF_ERROR(
        ValidateTokens("the injection", tokens, generator_.engine().limits().vocab_size));
    KVRELAY_RETURN_IF_ERROR(segment_->FinishEarly());
    const std::string text = output_.Inject(cut, tokens);
    KVRELAY_RETURN_IF_ERROR(channel_.Write(Injected{cut.num_tokens, cut.num_bytes, tokens, text}));
    return Continue(cut.num_tokens);
  }

  absl::StatusOr<InteractionOutput::Cut> CutOf(const Injection& injection) const {
    if (injection.text_offset) return output_.CutAtByte(*injection.text_offset);
    if (injection.token_position) return output_.CutAtToken(*injection.token_position);
    return InvalidArgument("after `start`, each message must be an `inject` with a place");
  }

  // Goes on from the output as it now is, whose first `num_kept` tokens have their KV.
  absl::Status Continue(int num_kept) {
    Generation next = generation_;
    next.request.arrival = Clock::now();
    Input& input = next.request.input;
    input.num_history_tokens = std::ssize(input.tokens) + num_kept;
    // Only the tokens are cut, since Provenance::Truncate() would also close a gap of positions
    // before the output.
    const auto history = std::make_shared<Snapshot>(segment_->snapshot());
    history->tokens.resize(input.num_history_tokens);
    input.history = history;
    input.tokens.insert(input.tokens.end(), output_.tokens().begin(), output_.tokens().end());

    GenerateTask& task = next.task();
    task.num_earlier_output_tokens = std::ssize(output_.tokens());
    task.stop.min_tokens = std::max(0, task.stop.min_tokens - output_.num_generated());
    task.stop.max_tokens -= output_.num_generated();
    if (task.stop.max_tokens <= 0) {
      next.request.task = FillTask{};
      KVRELAY_RETURN_IF_ERROR(Send({{.finish_reason = FinishReason::kLength}}));
    }
    return StartSegment(std::move(next));
  }

  absl::Status Commit() {
    if (!turn_) return absl::OkStatus();
    const Session draft{.snapshot = std::make_shared<Snapshot>(segment_->snapshot()),
                        .tenant = generation_.request.tenant};
    KVRELAY_ASSIGN_OR_RETURN(
        const std::shared_ptr<KeptSequence> kept,
        sessions_.Load(draft, cancel_, FillTask{}, generation_.request.urgency));
    return turn_->Commit(*kept, {output_.tokens(), {"assistant", output_.text()}}, cancel_)
        .status();
  }

  const PromptEncoder& encoder_;
  Generator& generator_;
  Sessions& sessions_;
  InteractionChannel& channel_;
  const std::stop_token cancel_;
  Generation generation_;  // The first segment's, from which the later ones are derived.
  std::optional<Turn> turn_;
  InteractionOutput output_;
  // The usage and the time to the first token stay the prompt's, whatever is injected later.
  std::optional<GenerationUpdate> reported_;
  std::optional<OutputSegment> segment_;
};

}  // namespace

absl::Status RunInteraction(const PromptEncoder& encoder, Generator& generator, Sessions& sessions,
                            const Caller& caller, const GenerateRequest& request,
                            InteractionChannel& channel, const std::stop_token& cancel) {
  if (request.params.window) {
    return InvalidArgument(
        "an interaction takes no window: what that drops, an injection may need");
  }
  if (!request.params.resumed.empty()) return InvalidArgument("an interaction cannot resume");
  const auto* const chat = std::get_if<Chat>(&request.prompt);
  if (request.params.constraint || (chat && chat->options.may_call())) {
    return InvalidArgument(
        "an interaction's output is plain text, so it takes no structured_output, and tools only "
        "with the tool_choice none");
  }
  Interaction interaction(encoder, generator, sessions,
                          MakeGeneration(request.params, caller, generator.defaults()), channel,
                          cancel);
  return interaction.Run(caller, request);
}

}  // namespace kvrelay
