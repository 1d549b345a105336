#include "common/engine/generator.h"

#include <algorithm>
#include <deque>

#include "common/base/status.h"
#include "common/engine/choice_writer.h"
#include "common/engine/validate.h"

namespace kvrelay {
namespace {

// One prompt, computed or imported once, and the choices that are forked from it.
class Generation final : public Job {
 public:
  Generation(GenerationRequest request, const Tokenizer& tokenizer, KvSource* source,
             GenerationSink sink)
      : request_(std::move(request)),
        tokenizer_(tokenizer),
        source_(source),
        sink_(std::move(sink)),
        num_unfinished_(request_.num_choices) {
    update_.usage.num_prompt_tokens = std::ssize(request_.prompt);
  }

  void Start(JobId id, JobHost& host) override {
    host_ = &host;
    AddChoice({.job = id,
               .tokens = request_.prompt,
               .num_branches = request_.num_choices,
               .import_min = source_ ? std::optional(source_->min_tokens()) : std::nullopt});
  }

  void OnAdmitted(Track& track) override {
    if (!std::exchange(is_queued_, false)) return;
    update_.timing.queue = Elapsed();
    update_.usage.num_cached_tokens = track.num_computed;
    host_->totals().num_prompt_tokens += update_.usage.num_prompt_tokens;
    host_->totals().num_cached_tokens += track.num_computed;
    if (track.state == TrackState::kImporting) StartImport(track);
  }

  void OnCaughtUp(Track& track, std::span<const float> logits) override {
    if (update_.usage.num_completion_tokens > 0) return Extend(choices_[track.choice], logits);
    Fork(track);
    for (Choice& choice : choices_) {
      if (!has_ended()) Extend(choice, logits);
    }
    Timing& timing = update_.timing;
    timing.first_token = Elapsed();
    timing.prefill = timing.first_token - timing.queue - timing.transfer;
  }

  void Abort(absl::Status status) override {
    if (has_ended()) return;
    stop_import_.request_stop();
    for (Choice& choice : choices_) host_->scheduler().Remove(choice.track);
    update_.outcome = std::move(status);
  }

  void Report() override {
    if (update_.steps.empty() && !has_ended()) return;
    Timing& timing = update_.timing;
    timing.total = Elapsed();
    const int num_decoded = update_.usage.num_completion_tokens - request_.num_choices;
    if (num_decoded > 0) {
      timing.decode_tokens_per_s = num_decoded / ToSeconds(timing.total - timing.first_token);
    }
    sink_(update_);
    update_.steps.clear();
  }

  bool has_ended() const override { return update_.outcome.has_value(); }
  bool is_queued() const override { return is_queued_; }

 private:
  struct Choice {
    Track track;
    ChoiceWriter writer;
  };

  Duration Elapsed() const { return Clock::now() - request_.arrival; }

  void AddChoice(Track track) {
    choices_.push_back(
        {std::move(track), ChoiceWriter(tokenizer_, request_.stop, request_.skip_special_tokens)});
    host_->scheduler().Add(choices_.back().track);
  }

  void StartImport(const Track& track) {
    ++host_->totals().num_handoffs;
    const std::span<const Token> tokens = track.reusable_tokens();
    // By the time it is done, this job may be gone: `this` is touched only through PostTo.
    auto done = [this, host = host_, id = track.job, start = Clock::now()](ImportResult result) {
      host->PostTo(id, [this, result = std::move(result), elapsed = Clock::now() - start] {
        FinishImport(result, elapsed);
      });
    };
    source_->Fetch({.request_id = request_.id,
                    .tokens = {tokens.begin(), tokens.end()},
                    .first_position = track.num_computed,
                    .pages = host_->Lend(track),
                    .stop = stop_import_.get_token()},
                   std::move(done));
  }

  // Whatever did not arrive is simply still missing, and is computed here like any prompt.
  void FinishImport(const ImportResult& result, Duration elapsed) {
    Track& track = choices_.front().track;
    track.state = TrackState::kRunning;
    track.is_publishable = !result.is_converted || result.num_tokens == 0;
    track.Advance(result.num_tokens);

    update_.usage.num_remote_tokens = result.num_tokens;
    update_.usage.kv_bytes_received = result.size_bytes;
    if (!result.status.ok()) update_.usage.fallback = MessageOf(result.status);
    const Duration remote_queue = std::min(result.remote_queue, elapsed);
    update_.timing.queue += remote_queue;
    update_.timing.transfer = std::max(elapsed - remote_queue - result.remote_compute, Duration());

    EngineTotals& totals = host_->totals();
    totals.num_remote_tokens += result.num_tokens;
    totals.kv_bytes_received += result.size_bytes;
    totals.num_fallbacks += result.status.ok() ? 0 : 1;
  }

  void Fork(Track& prompt) {
    prompt.num_branches = 1;
    for (int choice = 1; choice < request_.num_choices; ++choice) {
      Track fork = prompt;
      fork.choice = choice;
      fork.kv = std::make_shared<Sequence>(prompt.kv->Fork());
      AddChoice(std::move(fork));
      update_.usage.num_shared_pages = std::ssize(prompt.kv->pages());
    }
    // From here on, a step allocates nothing. The memory is touched only as it is used.
    const int max_tokens = std::ssize(prompt.tokens) + request_.stop.max_tokens;
    for (Choice& choice : choices_) {
      choice.track.tokens.reserve(max_tokens);
      choice.track.kv->Expect(max_tokens);
    }
  }

  // Samples, counts and stops: the one path that every token takes.
  void Extend(Choice& choice, std::span<const float> logits) {
    Track& track = choice.track;
    const int num_prompt_tokens = update_.usage.num_prompt_tokens;
    SamplingPoint point{track.choice, track.tokens, num_prompt_tokens};
    if (std::ssize(track.tokens) - num_prompt_tokens < request_.stop.min_tokens) {
      point.banned = request_.stop.tokens;
    }
    const absl::StatusOr<Token> token = host_->sampler().Sample(logits, request_.sampling, point);
    if (!token.ok()) return Abort(token.status());

    track.tokens.push_back(*token);
    ++update_.usage.num_completion_tokens;
    ++host_->totals().num_generated_tokens;

    ChoiceStep& step = update_.steps.emplace_back(ChoiceStep{track.choice, *token});
    if (request_.num_logprobs) {
      step.logprobs = ComputeLogprobs(logits, *token, *request_.num_logprobs);
    }
    step.finish_reason =
        choice.writer.Append(std::span(track.tokens).subspan(num_prompt_tokens), step.text);
    if (step.finish_reason == FinishReason::kNone) return;
    host_->scheduler().Remove(track);
    if (--num_unfinished_ == 0) update_.outcome = absl::OkStatus();
  }

  const GenerationRequest request_;
  const Tokenizer& tokenizer_;
  KvSource* const source_;
  GenerationSink sink_;

  JobHost* host_ = nullptr;
  std::deque<Choice> choices_;  // a deque, since the scheduler points at the tracks
  int num_unfinished_;
  bool is_queued_ = true;
  std::stop_source stop_import_;
  GenerationUpdate update_;
};

}  // namespace

Generator::Generator(Engine& engine, const Tokenizer& tokenizer, KvSource* source)
    : engine_(engine), tokenizer_(tokenizer), source_(source) {
  const auto add = [this](std::span<const Token> tokens) {
    for (const Token token : tokens) {
      const bool can_be_sampled = token >= 0 && token < engine_.limits().vocab_size;
      if (can_be_sampled && std::ranges::count(eos_tokens_, token) == 0) {
        eos_tokens_.push_back(token);
      }
    }
  };
  add(engine.model_info().eos_tokens);
  add(tokenizer.eos_tokens());
}

absl::Status Generator::Start(GenerationRequest request, GenerationSink sink,
                              std::stop_token cancel) const {
  const EngineLimits& limits = engine_.limits();
  KVRELAY_RETURN_IF_ERROR(ValidateRequest(request, limits));

  StopParams& stop = request.stop;
  stop.max_tokens = std::min<int>(stop.max_tokens, limits.max_tokens() - request.prompt.size());
  if (!stop.ignore_eos)
    stop.tokens.insert(stop.tokens.end(), eos_tokens_.begin(), eos_tokens_.end());
  return engine_.Submit(
      std::make_unique<Generation>(std::move(request), tokenizer_, source_, std::move(sink)),
      std::move(cancel));
}

}  // namespace kvrelay
