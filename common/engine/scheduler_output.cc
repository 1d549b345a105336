// The one path that every sampled token takes: it is appended, confirmed, and then may end its
// choice.
//
// Without GenerateTask::needs_confirmation, a token is confirmed as soon as it is appended. With
// it, the caller answers later, and may instead stop the choice at that token. The choice runs on
// in the meantime, but whatever cannot be undone waits for the answer: counting a token in the
// totals, publishing its KV, moving a window, changing LongRoPE's factors, ending the choice, and
// failing at a dead end of its grammar.
#include <algorithm>
#include <memory>
#include <utility>

#include "common/engine/rope_factors.h"
#include "common/engine/scheduler.h"
#include "kernels/sampling_rules.h"

namespace kvrelay {
namespace {

// The number of unconfirmed tokens among the first `num_tokens` of the choice's output.
int CountUnconfirmedIn(const RequestState& state, const Sequence& sequence, int num_tokens) {
  const int num_confirmed = sequence.size() - sequence.num_unconfirmed - state.num_input_tokens();
  return std::clamp(num_tokens - num_confirmed, 0, sequence.num_unconfirmed);
}

// The error for a grammar that leaves nothing to sample at `point`, after `num_generated` tokens.
absl::Status DeadEndError(SamplingPoint point, int num_generated, int vocab_size) {
  point.banned = {};
  if (!IsDeadEnd(point, vocab_size)) {
    return InvalidArgument("after ", num_generated,
                           " tokens of output the grammar allows only stop tokens, which "
                           "min_tokens forbids; lower min_tokens, or allow longer output");
  }
  return InvalidArgument(
      "after ", num_generated,
      " tokens of output the grammar allows no token; unset ignore_eos if it is set, or else "
      "change the grammar to one that the model's tokens can spell");
}

}  // namespace

// `samples` are the results for the tokens that the choice has just run: first the scores of input
// tokens, and then the next token if its KV has caught up.
void Scheduler::TakeSamples(RequestState& state, Choice& choice, std::span<SampleResult> samples) {
  Sequence& sequence = choice.sequence;
  for (; !samples.empty() && sequence.first_unscored != Sequence::kNoLimit;
       samples = samples.subspan(1)) {
    state.update.prompt_logprobs.push_back(*std::move(samples.front().logprobs));
    if (++sequence.first_unscored + 1 == sequence.size()) {
      sequence.first_unscored = Sequence::kNoLimit;
    }
  }
  if (sequence.num_missing() > 0) return;
  if (!sequence.wants_logits) return EndIfComputed(state, choice);
  if (state.is_forked) return AppendToken(state, choice, samples.front());

  Fork(state);
  for (Choice& each : state.choices) {
    if (state.has_ended()) return;  // An earlier choice has failed.
    if (!ResumeChoice(state, each)) AppendToken(state, each, samples[each.sequence.choice]);
  }
  Timing& timing = state.update.timing;
  timing.first_token = state.age();
  timing.prefill = timing.first_token - timing.queue - timing.transfer;
  totals_.first_token.Add(timing.first_token);
}

// Each of `samples` follows an accepted draft, which is the choice's last token by then. The choice
// takes them for as long as it would have gone on without drafts.
void Scheduler::TakeDrafts(RequestState& state, Choice& choice, const DraftTree& drafts,
                           std::span<SampleResult> samples) {
  Sequence& sequence = choice.sequence;
  int node = DraftTree::kRoot;
  for (SampleResult& sample : samples) {
    if (!sequence.table || !sequence.wants_logits || sequence.is_paused) break;
    if (!sample.token) {
      TakeFailedSample(state, choice, NextTokenSample(state, choice, /*row=*/0).point);
      break;
    }
    state.update.tokens.back().is_accepted_draft = true;
    ++state.update.usage.num_accepted_draft_tokens;
    if (choice.unconfirmed.empty()) {
      ++totals_.num_accepted_tokens;
    } else {
      choice.unconfirmed.back().is_accepted_draft = true;
    }
    if (kv_.is_hybrid()) {
      node = drafts.Child(node, sequence.tokens.back()).value();
      sequence.table->state().AcceptDraft(
          node, [&](int num_tokens) { return SnapshotAt(sequence, num_tokens); });
    }
    Advance(sequence, 1);
    AppendToken(state, choice, sample);
  }
  if (!sequence.table) return;
  sequence.table->state().ReleaseDrafts();
  sequence.table->Truncate(sequence.num_slots());
}

// The sample at `point` came back without a token. That fails the request, unless it is a dead end
// that the caller may still stop short of. The choice then pauses, and if the caller confirms all
// its tokens, it runs into the dead end again.
void Scheduler::TakeFailedSample(RequestState& state, Choice& choice, const SamplingPoint& point) {
  const int num_tokens = std::ssize(point.tokens);
  if (!IsDeadEnd(point, limits_.vocab_size)) {
    Abort(state.handle(), LogitsNotFinite(num_tokens - 1));
  } else if (choice.sequence.num_unconfirmed == 0) {
    Abort(state.handle(),
          DeadEndError(point, num_tokens - state.num_input_tokens(), limits_.vocab_size));
  } else {
    choice.is_at_dead_end = true;
    Settle(state, choice);
  }
}

void Scheduler::Fork(RequestState& state) {
  const GenerateTask& task = *state.request.generate();
  Sequence& prompt = state.choices.front().sequence;
  state.is_forked = true;
  prompt.num_branches = 1;
  for (int index = 1; index < task.num_choices; ++index) {
    Sequence& fork = state.choices.emplace_back(Choice{prompt}).sequence;
    fork.choice = index;
    fork.table = std::make_shared<PageTable>(prompt.table->Fork());
    planner_.Add(fork);
    state.update.usage.num_shared_pages = std::ssize(prompt.table->pages());
  }
  // From here on, a step allocates nothing. The memory is touched only as it is used.
  const int max_tokens = prompt.size() + task.stop.max_tokens;
  for (Choice& choice : state.choices) {
    choice.sequence.tokens.reserve(max_tokens);
    choice.sequence.table->Expect(std::min(max_tokens, limits_.max_tokens()));
    choice.unconfirmed.reserve(task.needs_confirmation ? task.max_unconfirmed_tokens : 1);
  }
  for (GrammarCursor& cursor : state.cursors) cursor.Reserve();
}

// Appends the tokens that the caller already has of this choice, and returns whether there are any.
// Their KV is simply missing, as it is after preemption.
bool Scheduler::ResumeChoice(RequestState& state, Choice& choice) {
  const std::vector<ResumedChoice>& resumed = state.request.generate()->resumed;
  Sequence& sequence = choice.sequence;
  if (resumed.empty() || resumed[sequence.choice].tokens.empty()) return false;
  const auto& [tokens, has_finished] = resumed[sequence.choice];
  sequence.tokens.insert(sequence.tokens.end(), tokens.begin(), tokens.end());
  state.update.usage.num_completion_tokens += std::ssize(tokens);
  state.num_resumed_tokens += std::ssize(tokens);
  choice.has_final_token = has_finished;
  Settle(state, choice);
  return true;
}

void Scheduler::AppendToken(RequestState& state, Choice& choice, SampleResult& sample) {
  const GenerateTask& task = *state.request.generate();
  Sequence& sequence = choice.sequence;
  GrammarCursor* const grammar = state.CursorOf(sequence.choice);
  if (grammar && !grammar->Append(*sample.token)) {
    return Abort(state.handle(), Error(absl::StatusCode::kInternal, "the grammar rejected token ",
                                       *sample.token, ", which its own mask had allowed"));
  }
  if (absl::Status cost = grammar ? grammar->CheckCost() : absl::OkStatus(); !cost.ok()) {
    return Abort(state.handle(), std::move(cost));
  }
  sequence.tokens.push_back(*sample.token);
  ++sequence.num_unconfirmed;
  UnconfirmedToken& token = choice.unconfirmed.emplace_back();
  const TimePoint now = Clock::now();
  if (const auto last = std::exchange(choice.last_token_time, now)) token.gap = now - *last;

  const FinishReason reason =
      task.stop.Check(std::span(sequence.tokens).subspan(state.num_input_tokens()));
  state.update.tokens.push_back(
      {sequence.choice, *sample.token, std::move(sample.logprobs), reason});
  ++state.update.usage.num_completion_tokens;
  choice.has_final_token = reason != FinishReason::kNone || state.finishes_early;
  if (!task.needs_confirmation) ConfirmTokens(choice, 1);
  Settle(state, choice);
}

// Makes the first `count` unconfirmed tokens final.
void Scheduler::ConfirmTokens(Choice& choice, int count) {
  for (const UnconfirmedToken& token : std::span(choice.unconfirmed).first(count)) {
    ++totals_.num_generated_tokens;
    totals_.num_computed_tokens += token.num_runs;
    if (token.is_accepted_draft) ++totals_.num_accepted_tokens;
    if (token.gap) totals_.token_gap.Add(*token.gap);
  }
  choice.unconfirmed.erase(choice.unconfirmed.begin(), choice.unconfirmed.begin() + count);
  choice.sequence.num_unconfirmed -= count;
  if (choice.sequence.table) Advance(choice.sequence, 0);
}

// Decides what comes next for a choice whose tokens have changed or been confirmed.
void Scheduler::Settle(RequestState& state, Choice& choice) {
  Sequence& sequence = choice.sequence;
  if (sequence.window) choice.counter.CatchUp(sequence.tokens, state.first_penalised());
  const bool needs_long_factors = !sequence.provenance.has_long_factors &&
                                  SwitchFactors(sequence, limits_.original_context).has_value();
  if (sequence.num_unconfirmed > 0) {
    sequence.is_paused = choice.has_final_token || choice.is_at_dead_end || needs_long_factors ||
                         sequence.size() > sequence.horizon ||
                         sequence.num_unconfirmed >= MaxUnconfirmedTokens(state.request, sequence);
    return;
  }
  sequence.is_paused = false;
  if (choice.has_final_token && state.request.keep == Keep::kNothing) {
    return EndChoice(state, choice);
  }
  if (needs_long_factors) FitRopeFactors(sequence);
  if (choice.has_final_token) {
    // A snapshot needs the KV of the final token too, which usually takes one more step.
    sequence.wants_logits = false;
    EndIfComputed(state, choice);
  }
}

void Scheduler::Confirm(RequestHandle handle, int choice_index, int num_tokens) {
  RequestState* const state = FindLive(handle);
  if (!state) return;
  Choice& choice = state->choices.at(choice_index);
  const int count = CountUnconfirmedIn(*state, choice.sequence, num_tokens);
  if (count == 0) return;
  ConfirmTokens(choice, count);
  Settle(*state, choice);
}

void Scheduler::StopAt(RequestHandle handle, int choice_index, int num_tokens) {
  RequestState* const state = FindLive(handle);
  if (!state) return;
  Choice& choice = state->choices.at(choice_index);
  Sequence& sequence = choice.sequence;
  const int num_kept = CountUnconfirmedIn(*state, sequence, num_tokens);
  if (num_kept == 0) return;

  // A final token is never counted as an accepted draft, and is run only for a snapshot.
  const bool runs_final_token = state->request.keep == Keep::kSnapshot;
  if (!runs_final_token) choice.unconfirmed[num_kept - 1].num_runs = 0;
  Usage& usage = state->update.usage;
  for (UnconfirmedToken& token : std::span(choice.unconfirmed).subspan(num_kept - 1)) {
    if (std::exchange(token.is_accepted_draft, false)) --usage.num_accepted_draft_tokens;
  }
  const int num_cut = sequence.num_unconfirmed - num_kept;
  usage.num_completion_tokens -= num_cut;
  choice.unconfirmed.resize(num_kept);
  sequence.num_unconfirmed = num_kept;
  sequence.tokens.resize(sequence.size() - num_cut);
  sequence.num_computed =
      std::min(sequence.num_computed, sequence.size() - (runs_final_token ? 0 : 1));
  // Truncate() would not do: after preemption, the cut slots may be pages from the prefix cache.
  if (sequence.table && sequence.table->num_tokens() > sequence.num_wanted_slots()) {
    *sequence.table = sequence.table->Fork(sequence.num_wanted_slots());
  }

  choice.has_final_token = true;
  ConfirmTokens(choice, num_kept);
  RestartIfStateIsAhead(sequence);
  Settle(*state, choice);
}

void Scheduler::FinishEarly(RequestHandle handle) {
  if (RequestState* state = FindLive(handle)) state->finishes_early = true;
}

}  // namespace kvrelay
