#include "common/engine/generation.h"

#include <algorithm>
#include <deque>

#include "common/base/log.h"
#include "common/base/status.h"
#include "common/engine/choice_writer.h"
#include "common/engine/rope_factors.h"
#include "common/engine/token_counter.h"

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

  // Makes each choice's writer, and brings it to where the caller's stream broke off.
  absl::Status Prepare() {
    for (int choice = 0; choice < request_.num_choices; ++choice) {
      ChoiceWriter& writer =
          writers_.emplace_back(tokenizer_, request_.stop, request_.skip_special_tokens);
      if (request_.resumed.empty()) continue;
      const auto& [tokens, has_finished] = request_.resumed[choice];
      std::string text;
      for (size_t count = 1; count <= tokens.size(); ++count) {
        const bool ends =
            writer.Append(std::span(tokens).first(count), text) != FinishReason::kNone;
        if (!ends || (has_finished && count == tokens.size())) continue;
        return InvalidArgument("resume goes on past token ", count, " of choice ", choice,
                               ", where this request ends on this worker");
      }
      if (request_.keeps_kv) update_.resumed_text = std::move(text);
    }
    return absl::OkStatus();
  }

  Urgency urgency() const override { return request_.urgency; }
  JobOwner owner() const override { return {request_.tenant, KeyOfRequest(request_.id)}; }

  void Start(JobId id, JobHost& host) override {
    host_ = &host;
    Sequence track{.job = id,
                   .priority = request_.urgency.priority,
                   .level = request_.urgency.level(),
                   .tenant = request_.tenant,
                   .request = owner().request,
                   .tokens = request_.prompt,
                   .wants_logits = request_.samples,
                   .num_branches = request_.samples ? request_.num_choices : 0,
                   .base = request_.history ? request_.history->kv : nullptr,
                   .num_base_slots = request_.num_history_tokens,
                   .provenance = request_.provenance(),
                   .embeddings = request_.embeddings,
                   .window = request_.window,
                   .edit = request_.edit ? &*request_.edit : nullptr};
    // The last token is run again for its logits. If it is a sink, their saved copy is then stale.
    if (auto& sinks = track.provenance.sinks;
        sinks && sinks->num_slots > std::ssize(track.tokens) - (request_.samples ? 1 : 0)) {
      sinks.reset();
    }
    if (track.window) {
      // The history has been computed whole, and must be again if it is rebuilt.
      track.horizon = std::max<int>(track.window->capacity(), request_.num_history_tokens);
    }
    FitFactors(track);
    const bool needs_upload = track.provenance.num_derived < track.num_base_slots;
    if (request_.scores_prompt && request_.prompt.size() > 1) {
      track.first_unscored = 0;
    } else if (source_ && (source_->takes_history() || !needs_upload)) {
      track.import_min = std::max(source_->min_tokens(), request_.history ? 1 : 0);
    }
    AddChoice(std::move(track));
  }

  void OnAdmitted(Sequence& track) override {
    if (std::exchange(is_queued_, false)) {
      update_.timing.queue = Elapsed();
      host_->totals().queue.Add(update_.timing.queue);
      update_.usage.num_cached_tokens = track.num_computed;
      host_->totals().num_prompt_tokens += update_.usage.num_prompt_tokens;
      host_->totals().num_cached_tokens += track.num_computed;
    }
    if (track.state == SequenceState::kImporting && StartImport(track)) return;
    track.state = SequenceState::kRunning;
    EndIfComplete(track);
  }

  // The first token of every choice comes from the prompt's logits.
  void AddDraws(const Sequence& track, int index, int row,
                std::vector<SampleRequest>& draws) const override {
    if (index + 1 < std::ssize(track.tokens)) {
      const SamplingPoint point{.tokens = std::span(track.tokens).first(index + 1)};
      draws.push_back(
          {row, &greedy_, point, request_.num_logprobs.value_or(0), track.tokens[index + 1]});
      return;
    }
    if (!track.wants_logits) return;
    const int num_prompt_tokens = update_.usage.num_prompt_tokens;
    const TokenCounter& counter = choices_[track.choice].counter;
    SamplingPoint point{.choice = track.choice,
                        .tokens = track.tokens,
                        .num_prompt_tokens = FirstOutputToken(),
                        .counts = counter.counts(),
                        .num_counted = counter.num_counted()};
    if (std::ssize(track.tokens) - num_prompt_tokens < request_.stop.min_tokens) {
      point.banned = request_.stop.tokens;
    }
    const int end = is_forked_ ? track.choice + 1 : request_.num_choices;
    for (; point.choice < end; ++point.choice) {
      draws.push_back({row, &request_.sampling, point, request_.num_logprobs});
    }
  }

  int NumTokensToCome(const Sequence& track) const override {
    if (!is_forked_ || !track.wants_logits) return 1;
    return request_.stop.max_tokens -
           (static_cast<int>(track.tokens.size()) - update_.usage.num_prompt_tokens);
  }

  void OnDraftAccepted() override { ++update_.usage.num_accepted_draft_tokens; }

  void OnScored(Sequence& track, std::span<SampleResult> scores) override {
    for (SampleResult& score : scores)
      update_.prompt_logprobs.push_back(*std::move(score.logprobs));
    track.first_unscored += std::ssize(scores);
    if (track.first_unscored + 1 == std::ssize(track.tokens))
      track.first_unscored = Sequence::kNoLimit;
  }

  void OnCaughtUp(Sequence& track, std::span<SampleResult> drawn) override {
    if (!track.wants_logits) return EndIfComplete(track);
    if (is_forked_) return Extend(choices_[track.choice], drawn.front());
    Fork(track);
    for (Choice& choice : choices_) {
      if (!Resume(choice.track)) Extend(choice, drawn[choice.track.choice]);
    }
    Timing& timing = update_.timing;
    timing.first_token = Elapsed();
    timing.prefill = timing.first_token - timing.queue - timing.transfer;
    host_->totals().first_token.Add(timing.first_token);
  }

  void OnEdited(Sequence& track) override { End(track, track.edit->Select(TokensInSlots(track))); }

  void Abort(absl::Status status) override {
    if (has_ended()) return;
    stop_import_.request_stop();
    for (Choice& choice : choices_) host_->scheduler().Remove(choice.track);
    Finish(std::move(status));
  }

  void Report() override {
    if (update_.steps.empty() && !has_ended()) return;
    Timing& timing = update_.timing;
    timing.total = Elapsed();
    const int num_decoded =
        update_.usage.num_completion_tokens - num_resumed_tokens_ - request_.num_choices;
    if (num_decoded > 0) {
      timing.decode_tokens_per_s = num_decoded / ToSeconds(timing.total - timing.first_token);
    }
    sink_(update_);
    update_.steps.clear();
    update_.kept.reset();
    update_.prompt_logprobs = {};
  }

  bool has_ended() const override { return update_.outcome.has_value(); }
  bool is_queued() const override { return is_queued_; }

 private:
  struct Choice {
    Sequence track;
    std::optional<TimePoint> last_token;
    TokenCounter counter;  // used only with a window, as nothing else outgrows the context
  };

  Duration Elapsed() const { return Clock::now() - request_.arrival; }

  // Where the output begins, for the penalties.
  int FirstOutputToken() const {
    return update_.usage.num_prompt_tokens - request_.num_earlier_output_tokens;
  }

  // If the track's KV has the wrong LongRoPE factors for its length, starts it again without any.
  void FitFactors(Sequence& track) const {
    std::optional<Provenance> provenance = SwitchFactors(track, host_->limits().original_context);
    if (!provenance) return;
    track.DropPages();
    track.base.reset();
    track.num_base_slots = 0;
    track.provenance = *std::move(provenance);
  }

  void AddChoice(Sequence track) {
    choices_.push_back({std::move(track)});
    host_->scheduler().Add(choices_.back().track);
  }

  // Returns false if the prompt is better computed here.
  bool StartImport(const Sequence& track) {
    const std::span<const Token> tokens = track.reusable_tokens();
    KvImport import{.request_id = request_.id,
                    .tokens = {tokens.begin(), tokens.end()},
                    .first_position = track.num_computed,
                    .pages = host_->Lend(track.kv),
                    .stop = stop_import_.get_token(),
                    .provenance = track.provenance,
                    .embeddings = track.embeddings,
                    .offers_history = request_.history && source_->takes_history(),
                    .traceparent = request_.traceparent,
                    .tenant = track.tenant,
                    .priority = std::max(track.priority, kMinPriority),
                    .granted_priority = std::max(track.level, kMinPriority)};
    if (!source_->IsWorthFetching(import)) return false;
    ++host_->totals().num_handoffs;
    // By the time it is done, this job may be gone: `this` is touched only through PostTo.
    auto done = [this, host = host_, id = track.job, start = Clock::now()](ImportResult result) {
      host->PostTo(id, [this, result = std::move(result), elapsed = Clock::now() - start] {
        FinishImport(result, elapsed);
      });
    };
    source_->Fetch(std::move(import), std::move(done));
    return true;
  }

  // Whatever did not arrive is simply still missing, and is computed here like any prompt.
  void FinishImport(const ImportResult& result, Duration elapsed) {
    Sequence& track = choices_.front().track;
    track.state = SequenceState::kRunning;
    if (result.has_other_numerics && result.num_tokens > 0) track.is_publishable = false;
    track.Advance(result.num_tokens);

    update_.usage.num_remote_tokens = result.num_tokens;
    update_.usage.kv_bytes_received = result.size_bytes;
    update_.usage.kv_bytes_uploaded = result.uploaded_bytes;
    if (!result.status.ok()) update_.usage.fallback = MessageOf(result.status);
    const Duration remote_queue = std::min(result.remote_queue, elapsed);
    update_.timing.queue += remote_queue;
    update_.timing.transfer = std::max(elapsed - remote_queue - result.remote_compute, Duration());

    EngineTotals& totals = host_->totals();
    totals.num_remote_tokens += result.num_tokens;
    totals.kv_bytes_received += result.size_bytes;
    totals.kv_bytes_uploaded += result.uploaded_bytes;
    totals.handoff.Add(elapsed);
    totals.transfer.Add(update_.timing.transfer);
    if (!result.status.ok()) totals.fallbacks.Add(result.status);
    EndIfComplete(track);
  }

  void Fork(Sequence& prompt) {
    is_forked_ = true;
    prompt.num_branches = 1;
    for (int choice = 1; choice < request_.num_choices; ++choice) {
      Sequence fork = prompt;
      fork.choice = choice;
      fork.kv = std::make_shared<PageTable>(prompt.kv->Fork());
      AddChoice(std::move(fork));
      update_.usage.num_shared_pages = std::ssize(prompt.kv->pages());
    }
    // From here on, a step allocates nothing. The memory is touched only as it is used.
    const int max_tokens = std::ssize(prompt.tokens) + request_.stop.max_tokens;
    for (Choice& choice : choices_) {
      choice.track.tokens.reserve(max_tokens);
      choice.track.kv->Expect(std::min(max_tokens, host_->limits().max_tokens()));
    }
  }

  // Returns false if the caller has nothing of this choice. The KV of what it has is simply
  // missing, as after preemption.
  bool Resume(Sequence& track) {
    if (request_.resumed.empty()) return false;
    const auto& [tokens, has_finished] = request_.resumed[track.choice];
    track.tokens.insert(track.tokens.end(), tokens.begin(), tokens.end());
    update_.usage.num_completion_tokens += std::ssize(tokens);
    num_resumed_tokens_ += std::ssize(tokens);
    if (has_finished) EndOutput(track);
    NoteGrowth(track);
    return !tokens.empty();
  }

  // Counts and stops: the one path that every token takes.
  void Extend(Choice& choice, SampleResult& drawn) {
    Sequence& track = choice.track;
    const int num_prompt_tokens = update_.usage.num_prompt_tokens;
    track.tokens.push_back(*drawn.token);
    ++update_.usage.num_completion_tokens;
    ++host_->totals().num_generated_tokens;
    const TimePoint now = Clock::now();
    if (const auto last = std::exchange(choice.last_token, now))
      host_->totals().token_gap.Add(now - *last);

    ChoiceStep& step = update_.steps.emplace_back(ChoiceStep{track.choice, *drawn.token});
    step.logprobs = std::move(drawn.logprobs);
    step.finish_reason = writers_[track.choice].Append(
        std::span(track.tokens).subspan(num_prompt_tokens), step.text);
    if (step.finish_reason != FinishReason::kNone || request_.finish_early.stop_requested())
      EndOutput(track);
    NoteGrowth(track);
  }

  // After tokens were appended to the track, which may have ended since.
  void NoteGrowth(Sequence& track) {
    if (!track.kv) return;
    if (track.window) choices_[track.choice].counter.CatchUp(track.tokens, FirstOutputToken());
    if (!track.provenance.has_long_factors) FitFactors(track);
  }

  void EndOutput(Sequence& track) {
    if (!request_.keeps_kv) return End(track, {});
    track.wants_logits = false;  // one more step gives the last token its KV
  }

  void EndIfComplete(Sequence& track) {
    if (track.num_missing() == 0 && !track.edit) End(track, TokensInSlots(track));
  }

  static SlotRange Dropped(const Sequence& track) {
    if (track.num_dropped == 0) return {};
    const int first = static_cast<int>(track.window->num_sink_slots());
    return {first, first + track.num_dropped};
  }

  static std::vector<Token> TokensInSlots(const Sequence& track) {
    return Removal(Dropped(track), std::ssize(track.tokens), Gaps::kKeep).Select(track.tokens);
  }

  // `tokens` are those whose KV the track holds, if that is to be kept.
  void End(Sequence& track, std::vector<Token> tokens) {
    if (request_.keeps_kv) {
      Snapshot snapshot{std::move(tokens), track.provenance};
      snapshot.kv =
          host_->shelf().Keep(track.kv->Fork(), snapshot.can_be_rebuilt(), track.is_publishable);
      update_.kept = std::make_shared<KeptSequence>(
          KeptSequence{std::move(snapshot), Dropped(track), host_->Lend(track.kv)});
      // Whoever hears of the result finds its pages shared with no leftover of this job.
      request_.history.reset();
      track.base.reset();
    }
    host_->scheduler().Remove(track);
    if (--num_unfinished_ == 0) Finish(absl::OkStatus());
  }

  void Finish(absl::Status outcome) {
    host_->totals().outcomes.Add(outcome);
    if (outcome.ok()) host_->totals().request.Add(Elapsed());
    const LogLevel level = absl::IsInternal(outcome) ? LogLevel::kError : LogLevel::kDebug;
    if (IsLogged(level)) {
      LogRequest(level, {request_.id, request_.traceparent},
                 Cat(update_.usage.num_prompt_tokens, " tokens in, ",
                     update_.usage.num_completion_tokens, " out: ", outcome.ToString()));
    }
    update_.outcome = std::move(outcome);
  }

  GenerationRequest request_;
  const Tokenizer& tokenizer_;
  KvSource* const source_;
  GenerationSink sink_;
  const SamplingParams greedy_{.temperature = 0};

  JobHost* host_ = nullptr;
  std::deque<Choice> choices_;  // a deque, since the scheduler points at the tracks
  std::deque<ChoiceWriter> writers_;
  int num_unfinished_;
  int num_resumed_tokens_ = 0;
  bool is_forked_ = false;
  bool is_queued_ = true;
  std::stop_source stop_import_;
  GenerationUpdate update_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Job>> MakeGeneration(GenerationRequest request,
                                                    const Tokenizer& tokenizer, KvSource* source,
                                                    GenerationSink sink) {
  auto generation =
      std::make_unique<Generation>(std::move(request), tokenizer, source, std::move(sink));
  KVRELAY_RETURN_IF_ERROR(generation->Prepare());
  return generation;
}

}  // namespace kvrelay
