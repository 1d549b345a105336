// The rounds of a step: how the planner's batch becomes a plan, and the runner's output events.
#include <algorithm>
#include <cmath>
#include <utility>

#include "common/engine/scheduler.h"

namespace kvrelay {

// How the next token of a generating choice is to be sampled from the logits in `row`.
SampleRequest Scheduler::NextTokenSample(RequestState& state, const Choice& choice, int row) {
  const GenerateTask& task = *state.request.generate();
  const Sequence& sequence = choice.sequence;
  SamplingPoint point{.choice = sequence.choice,
                      .tokens = sequence.tokens,
                      .num_prompt_tokens = state.first_penalised(),
                      .counts = choice.counter.counts(),
                      .num_counted = choice.counter.num_counted()};
  if (sequence.size() - state.num_input_tokens() < task.stop.min_tokens) {
    point.banned = task.stop.tokens;
  }
  if (GrammarCursor* grammar = state.CursorOf(sequence.choice); grammar && state.is_forked) {
    point.allowed = grammar->Mask();
  }
  return {row, &task.sampling, point, task.num_logprobs};
}

// Adds the samples to be taken from `row`, which holds the logits of the token at `index`.
void Scheduler::AddSamples(RequestState& state, const Sequence& sequence, int index, int row,
                           std::vector<SampleRequest>& samples) {
  const GenerateTask* const task = state.request.generate();
  if (index + 1 < sequence.size()) {
    // The next token is the input's own, so only its logprobs are wanted.
    static const SamplingParams greedy{.temperature = 0};
    const int num_logprobs = task ? task->num_logprobs.value_or(0)
                                  : std::get<ScoreTask>(state.request.task).num_logprobs;
    const SamplingPoint point{.tokens = std::span(sequence.tokens).first(index + 1)};
    samples.push_back({row, &greedy, point, num_logprobs, sequence.tokens[index + 1]});
  } else if (sequence.wants_logits) {
    SampleRequest sample = NextTokenSample(state, state.choices[sequence.choice], row);
    if (state.is_forked) return samples.push_back(sample);

    // The first token of every choice is sampled from the prompt's logits, under the same mask. The
    // sample of a choice that is resumed goes unused, and its cursor is no longer at the start.
    std::span<const uint32_t> first_mask;
    for (int choice = 0; choice < task->num_choices; ++choice) {
      const bool is_masked =
          task->grammar && (task->resumed.empty() || task->resumed[choice].tokens.empty());
      if (is_masked && first_mask.empty()) first_mask = state.cursors[choice].Mask();
      sample.point.choice = choice;
      sample.point.allowed = is_masked ? first_mask : std::span<const uint32_t>();
      samples.push_back(sample);
    }
  }
}

const StepPlan& Scheduler::Schedule() {
  plan_.draft_requests.clear();
  plan_.sequences.clear();
  plan_.samples.clear();
  plan_.exports.clear();
  if (round_ == Round::kNone) PlanBatch();

  if (round_ == Round::kNone && (have_requests_changed_ || !batch_.admitted.empty())) {
    round_ = Round::kAdmission;
  } else if (round_ != Round::kDrafts && PlanDraftRequests()) {
    round_ = Round::kDrafts;
  } else {
    round_ = Round::kPass;
    PlanPass();
    PlanRunningAhead();
  }
  plan_.hands_out_pages = round_ == Round::kAdmission && !batch_.admitted.empty();
  plan_.is_started = is_pass_started_;
  plan_.has_progress = round_ == Round::kAdmission || !batch_.work.empty();
  TakePending(plan_);
  return plan_;
}

void Scheduler::TakePending(StepInput& input) {
  kv_.TakeOps(input.kv_ops);
  planner_.TakeReleasedDrafts(input.released_drafts);
}

void Scheduler::PlanBatch() {
  std::vector<Sequence*> to_edit;
  for (Sequence* sequence : sequences()) {
    if (sequence->awaits_edit()) to_edit.push_back(sequence);
  }
  for (Sequence* sequence : to_edit) {
    // An earlier edit may have preempted this sequence.
    if (sequence->awaits_edit()) ApplyEdit(*sequence);
  }
  planner_.Plan(batch_);
  if (const Sequence* stuck = batch_.deadlocked_export) {
    Abort(stuck->request,
          absl::ResourceExhaustedError("the KV pool is too small for this prompt beside others "
                                       "with the same start; raise --kv-memory"));
  }
  KeepToStartedPass();
}

// Returns whether any sequence may have drafts.
bool Scheduler::PlanDraftRequests() {
  // Beside a prompt's rows, a draft's row would cost as much as a token does.
  const auto is_decode = [](const Work& work) {
    return work.num_tokens == 1 && work.sequence->layers.is_all();
  };
  if (max_drafts_ == 0 || !std::ranges::all_of(batch_.work, is_decode)) return false;

  drafted_work_.clear();
  for (Work& work : batch_.work) {
    Sequence& sequence = *work.sequence;
    RequestState& state = requests_.at(sequence.request);
    if (!state.is_forked || !sequence.wants_logits || sequence.num_missing() != 1) continue;
    const int num_generated = sequence.size() - state.num_input_tokens();
    const int max_tokens_after = state.request.generate()->stop.max_tokens - num_generated - 1;
    if (max_tokens_after <= 0) continue;

    if (sequence.draft_id == kNoDraftId) sequence.draft_id = ++last_draft_id_;
    DraftRequest& request = plan_.draft_requests.emplace_back(DraftRequest{
        .id = sequence.draft_id,
        .sample = NextTokenSample(state, state.choices[sequence.choice], /*row=*/0),
        .max_tokens_after = max_tokens_after,
        .max_nodes = std::min({max_drafts_, max_tokens_after, sequence.horizon - sequence.size(),
                               limits_.max_tokens() - sequence.table->num_tokens()}),
        .tenant = sequence.tenant,
        .grammar = state.CursorOf(sequence.choice)});
    if (sequence.window) request.window_capacity = sequence.window->capacity();
    drafted_work_.push_back(&work);
  }
  plan_.num_undrafted_rows = std::ssize(batch_.work);
  return !drafted_work_.empty();
}

// Drafts take only pages that are available, and give back the unused ones within the step. A
// pass that has been started cannot take any, but leaves the next one free to.
void Scheduler::ReserveDrafts(std::span<const DraftTree> trees) {
  if (std::ranges::any_of(trees, &DraftTree::size)) may_run_ahead_ = false;
  if (is_pass_started_) return;
  for (size_t i = 0; i < trees.size(); ++i) {
    Work& work = *drafted_work_[i];
    const int num_drafts = trees[i].size();
    PageTable& table = *work.sequence->table;
    if (num_drafts == 0 || !table.state().ReserveDrafts(num_drafts)) continue;
    if (table.Reserve(num_drafts) != Grant::kOk) {
      table.state().ReleaseDrafts();
      continue;
    }
    work.drafts = &trees[i];
    totals_.num_draft_tokens += num_drafts;
  }
}

void Scheduler::PlanPass() {
  for (const Work& work : batch_.work) PlanStateRuns(work);
  int row = 0;
  for (const auto& [sequence, num_tokens, drafts] : batch_.work) {
    RequestState& state = requests_.at(sequence->request);
    if (is_pass_started_) row = sequence->started.row;
    SequenceInput& input = plan_.sequences.emplace_back(SequenceInput{
        .tokens = std::span(sequence->tokens).subspan(sequence->num_computed, num_tokens),
        .first_index = sequence->num_computed,
        .first_slot = sequence->num_slots(),
        .table = sequence->table.get(),
        .provenance = &sequence->provenance,
        .embeddings = sequence->embeddings.get(),
        .layers = sequence->layers,
        .residuals = &sequence->residuals,
        .num_logit_rows = sequence->NumLogitRows(num_tokens),
        .first_sample = static_cast<int>(plan_.samples.size())});
    const int end = sequence->num_computed + num_tokens;
    for (int index = end - input.num_logit_rows; index < end; ++index) {
      AddSamples(state, *sequence, index, row++, plan_.samples);
    }
    input.num_samples = std::ssize(plan_.samples) - input.first_sample;
    if (drafts) {
      input.drafts = drafts;
      input.draft_id = sequence->draft_id;
      input.num_banned_samples =
          state.request.generate()->stop.min_tokens - (end - state.num_input_tokens());
      input.grammar = state.CursorOf(sequence->choice);
      row += drafts->size();
    }
    if (sequence->state == SequenceState::kExporting) {
      plan_.exports.push_back({sequence->request, end, sequence->layers});
    }
  }
}

const StepEvents& Scheduler::Update(StepOutput& output) {
  if (round_ == Round::kAdmission) {
    for (SwapInFailure& failure : output.swap_in_failures) {
      Abort(failure.owner, std::move(failure.status));
    }
    for (Sequence* sequence : batch_.admitted) {
      if (RequestState* state = FindLive(sequence->request)) NoteAdmission(*state, *sequence);
    }
    std::erase_if(batch_.work, [](const Work& work) { return !work.sequence->table; });
    if (batch_.work.empty()) round_ = Round::kNone;
  } else if (round_ == Round::kDrafts) {
    ReserveDrafts(output.drafts);
  } else {
    if (!batch_.work.empty()) TakePassOutput(output);
    round_ = Round::kNone;
  }
  CollectUpdates();
  return events_;
}

void Scheduler::TakePassOutput(StepOutput& output) {
  CountPass(output.elapsed);
  planner_.Observe(batch_, output.elapsed);
  for (size_t i = 0; i < batch_.work.size(); ++i) {
    const auto& [sequence, num_tokens, drafts] = batch_.work[i];
    const SequenceInput& input = plan_.sequences[i];
    RequestState& state = requests_.at(sequence->request);
    const auto samples = std::span(output.samples).subspan(input.first_sample, input.num_samples);
    if (state.has_ended()) continue;  // Perhaps an earlier choice of this pass has failed.
    if (!input.layers.is_all()) {
      TakeSharedOutput(state, num_tokens, std::move(output.residuals[i]));
      continue;
    }

    NoteStateWritten(*sequence, num_tokens);
    Choice& choice = state.choices[sequence->choice];
    const auto failed =
        std::ranges::find_if(samples, [](const SampleResult& sample) { return !sample.token; });
    if (failed != samples.end()) {
      TakeFailedSample(state, choice,
                       plan_.samples[input.first_sample + (failed - samples.begin())].point);
      if (drafts && sequence->table) sequence->table->Truncate(sequence->num_wanted_slots());
      RestartIfStateIsAhead(*sequence);
      continue;
    }
    Advance(*sequence, num_tokens);
    TakeSamples(state, choice, samples);
    if (drafts) TakeDrafts(state, choice, *drafts, output.samples_after_drafts[i]);
  }
}

// The request's sequence has run some layers of its next `num_tokens`, which ended as `residuals`.
void Scheduler::TakeSharedOutput(RequestState& state, int num_tokens, Residuals residuals) {
  Choice& choice = state.choices.front();
  Sequence& sequence = choice.sequence;
  sequence.num_computed += num_tokens;
  if (!sequence.layers.has_last()) state.update.residuals = std::move(residuals);
  if (!sequence.layers.has_first() && sequence.num_runnable() == 0) {
    sequence.residuals = {};
    events_.out_of_residuals.push_back(state.handle());
  }
  if (sequence.state == SequenceState::kExporting) EndIfComputed(state, choice);
}

// The run of an unconfirmed token is counted when that token is, so that the total does not depend
// on how late a stop is found.
void Scheduler::CountPass(Duration elapsed) {
  int num_rows = 0;
  for (const auto& [sequence, num_tokens, drafts] : batch_.work) {
    const double share = sequence->layers.ShareOf(limits_.num_layers);
    num_rows += static_cast<int>(std::lround(share * num_tokens)) + (drafts ? drafts->size() : 0);
    if (sequence->num_unconfirmed == 0) continue;
    Choice& choice = requests_.at(sequence->request).choices[sequence->choice];
    const int first_unconfirmed = sequence->size() - sequence->num_unconfirmed;
    const int end = sequence->num_computed + num_tokens;
    for (int index = std::max(sequence->num_computed, first_unconfirmed); index < end; ++index) {
      ++choice.unconfirmed[index - first_unconfirmed].num_runs;
      --totals_.num_computed_tokens;
    }
  }
  totals_.num_computed_tokens += num_rows;
  totals_.num_overlapped_steps += is_pass_started_;
  totals_.step.Add(elapsed);
  totals_.step_sequences.Add(static_cast<double>(batch_.work.size()));
  totals_.step_tokens.Add(num_rows);
}

void Scheduler::CollectUpdates() {
  have_requests_changed_ = false;
  for (auto& [handle, state] : requests_) {
    RequestUpdate& update = state.update;
    const bool has_news = !update.tokens.empty() || !update.residuals.empty() || state.pages_to_pin;
    if (!has_news && !state.has_ended()) continue;
    Timing& timing = update.timing;
    timing.total = state.age();
    // The first token of each choice belongs to the prefill.
    const int num_decoded = update.usage.num_completion_tokens - state.num_resumed_tokens -
                            static_cast<int>(state.choices.size());
    timing.decode_tokens_per_s =
        num_decoded > 0 ? num_decoded / ToSeconds(timing.total - timing.first_token) : 0;
    events_.updates.push_back(&state);
  }
}

void Scheduler::ClearEvents() {
  for (RequestState* state : events_.updates) {
    if (state->has_ended()) {
      requests_.erase(state->handle());
      continue;
    }
    state->update.tokens.clear();
    state->update.prompt_logprobs = {};
    state->update.residuals = {};
    state->update.pages.reset();
    state->pages_to_pin.reset();
  }
  events_.updates.clear();
  events_.loads.clear();
  events_.saves.clear();
  events_.imports.clear();
  events_.out_of_residuals.clear();
}

}  // namespace kvrelay
