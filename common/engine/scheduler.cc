// The life of a request: how it starts, gets its KV and ends.
#include "common/engine/scheduler.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "common/base/check.h"
#include "common/base/status.h"
#include "common/engine/rope_factors.h"
#include "common/engine/sliding_window.h"
#include "common/kv/edit_plan.h"

namespace kvrelay {
namespace {

// Sets up the sequence of a request to generate, score, fill or edit.
void SetUpForInput(const Request& request, Sequence& sequence) {
  const Input& input = request.input;
  const GenerateTask* const task = request.generate();
  sequence.wants_logits = task != nullptr;
  sequence.num_branches = task ? task->num_choices : 0;
  if (const auto* edit = std::get_if<EditTask>(&request.task)) sequence.edit = &edit->edit;
  sequence.base = input.history ? input.history->kv : nullptr;
  sequence.num_base_slots = input.num_history_tokens;
  sequence.provenance = input.provenance();
  // The last token is run again for its logits. If it is a sink, the sinks' copy is then stale.
  if (auto& sinks = sequence.provenance.sinks;
      sinks && sinks->num_slots > sequence.size() - (task ? 1 : 0)) {
    sinks.reset();
  }
  sequence.window = request.window;
  if (request.window) {
    // The history was computed without a shift, and must be again if it is rebuilt.
    sequence.horizon = std::max<int>(request.window->capacity(), input.num_history_tokens);
  }
}

// Decides whether the input is scored, which must be done here, or else may be imported.
void SetUpScoringOrImport(const Request& request, Sequence& sequence) {
  const bool scores =
      request.is<ScoreTask>() || (request.generate() && request.generate()->scores_input);
  const KvSource* const source = request.input.source;
  const bool needs_upload = !sequence.provenance.CanRebuild(sequence.num_base_slots);
  if (scores && sequence.size() > 1) {
    sequence.first_unscored = 0;
  } else if (source && (source->takes_history() || !needs_upload)) {
    sequence.import_min = std::max(source->min_tokens(), request.input.history ? 1 : 0);
  }
}

void SetUpForExport(const ExportTask& task, Sequence& sequence) {
  sequence.provenance = task.provenance;
  sequence.provenance.lacks_layers = !task.layers.is_all();
  sequence.import_min = 1;
  sequence.import_end = task.num_offered_tokens;
  sequence.layers = task.layers;
  if (task.max_step_tokens > 0) sequence.max_step_tokens = task.max_step_tokens;
  // The next worker needs the residuals of all the tokens that the one before has computed.
  if (!task.layers.has_first()) sequence.reuse_end = task.num_offered_tokens;
}

// The range of the sequence's tokens that its window has dropped.
SlotRange DroppedRange(const Sequence& sequence) {
  if (sequence.num_dropped == 0) return {};
  const int first = static_cast<int>(sequence.window->num_sink_slots());
  return {first, first + sequence.num_dropped};
}

// The tokens whose KV a finished sequence holds.
std::vector<Token> KeptTokens(const Sequence& sequence) {
  const std::vector<Token> tokens =
      Removal(DroppedRange(sequence), sequence.size(), Gaps::kKeep).Select(sequence.tokens);
  return sequence.edit ? sequence.edit->Select(tokens) : tokens;
}

}  // namespace

Scheduler::Scheduler(KvManager& kv, const EngineLimits& limits, StepBudget budget, int max_drafts,
                     ReleaseMemoryFn release_memory, bool overlaps)
    : kv_(kv),
      limits_(limits),
      max_drafts_(max_drafts),
      overlaps_(overlaps && !kv.is_hybrid()),
      planner_(kv, limits, budget, std::move(release_memory)) {}

RequestState* Scheduler::FindLive(RequestHandle handle) {
  const auto found = requests_.find(handle);
  return found == requests_.end() || found->second.has_ended() ? nullptr : &found->second;
}

void Scheduler::Add(RequestHandle handle, Request new_request, std::vector<GrammarCursor> cursors,
                    std::optional<int> num_stored_tokens) {
  RequestState& state = requests_[handle];
  const Request& request = state.request = std::move(new_request);
  state.cursors = std::move(cursors);
  state.num_stored_tokens = num_stored_tokens;
  state.update.handle = handle;
  state.update.usage.num_prompt_tokens = std::ssize(request.input.tokens);

  Sequence& sequence = state.choices.emplace_back().sequence;
  sequence = {.request = handle,
              .priority = request.urgency.priority,
              .level = request.urgency.level(),
              .tenant = request.tenant,
              .call = state.owner().call,
              .tokens = request.input.tokens,
              .embeddings = request.input.embeddings,
              .first_kept_slot = request.FirstKeptSlot(),
              .load_end = num_stored_tokens.value_or(0)};
  absl::Status status;
  if (const auto* reserve = std::get_if<ReserveTask>(&request.task)) {
    // The planner sees an import of unknown tokens, and so reserves pages and computes nothing.
    sequence.tokens.assign(int64_t{reserve->num_pages} * limits_.page_size, kNoToken);
    sequence.import_min = 0;
  } else if (const auto* exported = std::get_if<ExportTask>(&request.task)) {
    SetUpForExport(*exported, sequence);
    status = SetUpState(request, sequence);
  } else {
    SetUpForInput(request, sequence);
    FitRopeFactors(sequence);
    status = SetUpState(request, sequence);
    SetUpScoringOrImport(request, sequence);
  }
  planner_.Add(sequence);
  have_requests_changed_ = true;
  if (!status.ok()) Abort(handle, std::move(status));
}

void Scheduler::Abort(RequestHandle handle, absl::Status status) {
  RequestState* const state = FindLive(handle);
  if (!state) return;
  for (Choice& choice : state->choices) {
    Retire(*state, choice.sequence);
    // The caller has been sent the unconfirmed tokens, so they count as generated.
    ConfirmTokens(choice, std::ssize(choice.unconfirmed));
    choice.has_ended = true;
  }
  EndRequest(*state, std::move(status));
}

// Runs each time that a sequence gets pages, once the KV that it reuses is in them.
void Scheduler::NoteAdmission(RequestState& state, Sequence& sequence) {
  RequestUpdate& update = state.update;
  Choice& choice = state.choices[sequence.choice];
  if (state.request.is<ReserveTask>()) {
    sequence.table->window().ReleaseBefore(sequence.first_kept_slot / limits_.page_size);
    state.pages_to_pin = sequence.table;
    return EndChoice(state, choice);
  }
  if (sequence.state == SequenceState::kLoading) {
    const int num_loaded = sequence.num_loadable() / limits_.page_size * limits_.page_size;
    if (kv_.is_hybrid()) sequence.table->state().ExpectSnapshot(num_loaded);
    return events_.loads.push_back(&state);
  }
  const bool imports = sequence.state == SequenceState::kImporting;
  if (std::exchange(state.is_queued, false)) {
    update.timing.queue = state.age();
    // A source may yet decline the prompt, which then queues again.
    if (!imports || state.request.is<ExportTask>()) totals_.queue.Add(update.timing.queue);
    if (!state.was_declined) totals_.num_prompt_tokens += state.num_input_tokens();
    const int num_found = std::max<int>(0, sequence.num_computed - update.usage.num_cached_tokens);
    update.usage.num_cached_tokens += num_found;
    totals_.num_cached_tokens += num_found;
  }
  if (state.request.is<ExportTask>()) {
    state.pages_to_pin = sequence.table;
    update.needs_history = imports;
    if (!imports) sequence.state = SequenceState::kExporting;
  } else if (imports) {
    return events_.imports.push_back(&state);
  }
  EndIfComputed(state, choice);
}

void Scheduler::FinishLoad(RequestHandle handle, int num_tokens) {
  RequestState* const state = FindLive(handle);
  if (!state) return;
  Sequence& sequence = state->choices.front().sequence;
  sequence.table->Publish(std::span(sequence.tokens).first(num_tokens), sequence.tenant,
                          {.has_long_factors = sequence.provenance.has_long_factors});
  state->num_stored_tokens = num_tokens;
  sequence.load_end = 0;
  planner_.DropPages(sequence);
}

void Scheduler::AddResiduals(RequestHandle handle, Residuals residuals) {
  RequestState* const state = FindLive(handle);
  if (!state) return;
  Sequence& sequence = state->choices.front().sequence;
  if (sequence.state == SequenceState::kImporting && sequence.residuals.empty()) {
    // The tokens before these are whole. They are published when the import has finished.
    sequence.num_computed = residuals.tokens.begin;
    sequence.layers.begin = residuals.layer;
  }
  sequence.residuals.Append(std::move(residuals));
}

bool Scheduler::HasResiduals(RequestHandle handle) {
  const RequestState* const state = FindLive(handle);
  return state && !state->choices.front().sequence.residuals.empty();
}

void Scheduler::FinishImport(RequestHandle handle, const ImportResult& result, Duration elapsed) {
  RequestState* const state = FindLive(handle);
  if (!state) return;
  Sequence& sequence = state->choices.front().sequence;
  KVRELAY_CHECK(sequence.residuals.empty());
  sequence.state = SequenceState::kRunning;
  if (result.is_declined) {
    // The prompt queues like any that is computed here, so an earlier one may yet publish its
    // start.
    state->is_queued = state->was_declined = true;
    return planner_.DropPages(sequence);
  }
  sequence.layers = {};
  sequence.num_computed = state->update.usage.num_cached_tokens;
  if (result.has_other_numerics && result.num_tokens > 0) sequence.provenance.is_foreign = true;
  TakeImport(sequence, result);

  Usage& usage = state->update.usage;
  usage.num_remote_tokens = result.num_tokens;
  usage.kv_bytes_received = result.size_bytes;
  usage.kv_bytes_uploaded = result.uploaded_bytes;
  if (!result.status.ok()) usage.fallback = MessageOf(result.status);
  Timing& timing = state->update.timing;
  totals_.queue.Add(timing.queue);
  const Duration remote_queue = std::min(result.remote_queue, elapsed);
  timing.queue += remote_queue;
  timing.transfer = std::max(elapsed - remote_queue - result.remote_compute, Duration());

  ++totals_.num_handoffs;
  totals_.num_remote_tokens += result.num_tokens;
  totals_.kv_bytes_received += result.size_bytes;
  totals_.kv_bytes_uploaded += result.uploaded_bytes;
  totals_.handoff.Add(elapsed);
  totals_.transfer.Add(timing.transfer);
  if (!result.status.ok()) totals_.fallbacks.Add(result.status);
  EndIfComputed(*state, state->choices.front());
}

void Scheduler::TakeImport(Sequence& sequence, const ImportResult& result) {
  const bool skips_window_pages = sequence.first_transferred_window_slot > sequence.num_slots();
  // A hand-off that broke may have overwritten part of a hybrid's state. One that skips window
  // pages is of no use unless it reaches its end.
  if (result.num_tokens == 0 && (skips_window_pages || (kv_.is_hybrid() && !result.status.ok()))) {
    return planner_.DropPages(sequence);
  }
  if (skips_window_pages) {
    KVRELAY_CHECK(sequence.num_computed + result.num_tokens == sequence.num_importable());
    // The last of the earlier window pages may be partly filled, and must not be published.
    sequence.table->window().ReleaseBefore(sequence.first_transferred_window_slot /
                                           limits_.page_size);
  }
  NoteStateWritten(sequence, result.num_tokens);
  Advance(sequence, result.num_tokens);
}

void Scheduler::ResumeExport(RequestHandle handle) {
  RequestState* const state = FindLive(handle);
  if (!state) return;
  Sequence& sequence = state->choices.front().sequence;
  sequence.state = SequenceState::kExporting;
  sequence.provenance.is_foreign = true;
  NoteStateWritten(sequence, sequence.import_end - sequence.num_computed);
  Advance(sequence, sequence.import_end - sequence.num_computed);
  EndIfComputed(*state, state->choices.front());
}

// If the sequence's KV has the wrong LongRoPE factors for its length, starts it again without KV.
void Scheduler::FitRopeFactors(Sequence& sequence) {
  std::optional<Provenance> provenance = SwitchFactors(sequence, limits_.original_context);
  if (!provenance) return;
  planner_.DropPages(sequence);
  sequence.base.reset();
  sequence.num_base_slots = 0;
  sequence.provenance = *std::move(provenance);
}

// Records that the KV of more tokens is in place, and offers it to the prefix cache. The KV of
// unconfirmed tokens is not offered yet, since a published page cannot be taken back.
void Scheduler::Advance(Sequence& sequence, int num_tokens) {
  sequence.num_computed += num_tokens;
  sequence.table->Publish(std::span(sequence.tokens).first(sequence.num_final()), sequence.tenant,
                          sequence.provenance);
}

// Applies the sequence's own edit, or moves its window. If pages are short, a later step retries.
void Scheduler::ApplyEdit(Sequence& sequence) {
  const int num_slots = sequence.num_slots();
  const bool moves_window = sequence.num_missing() > 0;
  SlotRange dropped;
  if (moves_window) {
    dropped = sequence.window->Outside(num_slots + 1);
    dropped.end = std::min(dropped.end, num_slots);
  }
  const EditPlan plan(moves_window ? Removal(dropped, num_slots, Gaps::kMoveSinks) : *sequence.edit,
                      sequence.provenance, num_slots, limits_.page_size);
  if (!planner_.MakeRoom(sequence, [&] { return kv_.Edit(*sequence.table, plan); })) return;

  sequence.provenance = plan.provenance();
  sequence.base.reset();
  if (moves_window) {
    sequence.num_dropped += dropped.size();
    sequence.horizon = sequence.num_dropped + static_cast<int>(sequence.window->capacity());
  } else {
    RequestState& state = requests_.at(sequence.request);
    EndChoice(state, state.choices.front());
  }
}

// Takes a sequence that has ended out of the order, and offers its pages to the lower tiers.
void Scheduler::Retire(RequestState& state, Sequence& sequence) {
  const int num_tokens =
      sequence.table ? sequence.table->num_published_pages() * limits_.page_size : 0;
  if (state.num_stored_tokens && num_tokens > 0) {
    int& num_stored = *state.num_stored_tokens;
    const auto saved = std::make_shared<PageTable>(sequence.table->Fork(num_tokens));
    saved->HoldAttachments();
    events_.saves.push_back({saved,
                             {sequence.tokens.begin(), sequence.tokens.begin() + num_tokens},
                             {sequence.tenant, sequence.provenance.has_long_factors},
                             std::min(num_stored, num_tokens)});
    // The other choices have the same input.
    num_stored = std::max(num_stored, std::min(num_tokens, state.num_input_tokens()));
  }
  planner_.Remove(sequence);
}

// Ends a choice that has all its KV, unless it has yet to be edited. A choice that is still
// generating always lacks the KV of its last token.
void Scheduler::EndIfComputed(RequestState& state, Choice& choice) {
  const Sequence& sequence = choice.sequence;
  if (sequence.num_missing() == 0 && !sequence.edit) EndChoice(state, choice);
}

void Scheduler::EndChoice(RequestState& state, Choice& choice) {
  Sequence& sequence = choice.sequence;
  if (state.request.keep == Keep::kSnapshot) {
    SlideWindow(sequence, sequence.num_slots(), limits_, *sequence.table);
    Snapshot snapshot{KeptTokens(sequence), sequence.provenance,
                      kv_.Keep(sequence.table->Fork(), sequence.provenance)};
    state.update.kept =
        std::make_shared<KeptSequence>(KeptSequence{std::move(snapshot), DroppedRange(sequence)});
    state.pages_to_pin = sequence.table;
    // By the time that the caller hears of the result, this request must no longer hold the
    // history.
    state.request.input.history.reset();
    sequence.base.reset();
  }
  Retire(state, sequence);
  choice.has_ended = true;
  if (std::ranges::all_of(state.choices, &Choice::has_ended)) EndRequest(state, absl::OkStatus());
}

void Scheduler::EndRequest(RequestState& state, absl::Status outcome) {
  // A reservation is only a part of a client's call, so the metrics of requests leave it out.
  if (!state.request.is<ReserveTask>()) {
    totals_.outcomes.Add(outcome);
    if (outcome.ok()) totals_.request.Add(state.age());
  }
  state.update.outcome = std::move(outcome);
  have_requests_changed_ = true;
}

}  // namespace kvrelay
