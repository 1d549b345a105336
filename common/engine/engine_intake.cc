// How requests, and their callers' later messages, get from other threads to the scheduler.
#include <algorithm>
#include <utility>

#include "common/base/refusals.h"
#include "common/base/status.h"
#include "common/engine/engine.h"
#include "common/engine/scheduler.h"

namespace kvrelay {
namespace {

// Returns a cursor for each choice of a request with a grammar, past the choice's resumed tokens.
absl::StatusOr<std::vector<GrammarCursor>> StartCursors(const Request& request, int vocab_size) {
  std::vector<GrammarCursor> cursors;
  const GenerateTask* const task = request.generate();
  if (!task || !task->grammar) return cursors;
  for (int choice = 0; choice < task->num_choices; ++choice) {
    GrammarCursor& cursor = cursors.emplace_back(task->grammar, vocab_size);
    if (task->resumed.empty()) continue;
    const std::vector<Token>& tokens = task->resumed[choice].tokens;
    for (size_t i = 0; i < tokens.size(); ++i) {
      if (cursor.Append(tokens[i])) continue;
      return InvalidArgument("resume holds token id ", tokens[i], " at index ", i, " of choice ",
                             choice,
                             ", where the grammar forbids it; resume with the request "
                             "that generated those tokens");
    }
  }
  return cursors;
}

}  // namespace

absl::StatusOr<RequestHandle> Engine::Submit(Request request, UpdateSink sink,
                                             std::stop_token cancel, LayerSink layer_sink) {
  // Replaying a long output takes a while, so it is done on this thread and outside the lock.
  absl::StatusOr<std::vector<GrammarCursor>> cursors = StartCursors(request, limits_.vocab_size);
  if (!cursors.ok()) return cursors.status();
  const std::optional<int> num_stored = CountStoredTokens(request);  // So is looking at the disk.

  // Posting under the lock keeps the requests in the order of their handles, and before a Close().
  const std::lock_guard lock(mutex_);
  if (request.urgency.priority >= closed_priority_) return ShuttingDown();
  const absl::StatusOr<bool> displaces =
      quota_.Add({request.tenant, CallKeyOf(request.id)}, request.urgency);
  if (!displaces.ok()) {
    ++num_refused_;
    return displaces.status();
  }
  const RequestHandle handle = ++last_handle_;
  tasks_.Post([this, handle, request = std::move(request), sink = std::move(sink),
               layer_sink = std::move(layer_sink), cancel = std::move(cancel),
               cursors = *std::move(cursors), displaces = *displaces, num_stored]() mutable {
    Client& client = clients_[handle];
    client.sink = std::move(sink);
    client.layer_sink = std::move(layer_sink);
    scheduler_->Add(handle, std::move(request), std::move(cursors), num_stored);
    if (cancel.stop_requested()) return scheduler_->Abort(handle, CallerCancelled());
    client.on_cancel.emplace(cancel, [this, handle] {
      tasks_.Post([this, handle] { scheduler_->Abort(handle, CallerCancelled()); });
    });
    if (displaces) DisplaceFor(scheduler_->requests().at(handle));
  });
  return handle;
}

// Aborts the least urgent and newest of the queued requests that the newcomer outranks. If all of
// those have left the queue since it was submitted, the newcomer itself has to go.
void Engine::DisplaceFor(const RequestState& newcomer) {
  const RequestState* last = &newcomer;
  for (const auto& [handle, state] : scheduler_->requests()) {
    const Request& other = state.request;
    if (!state.has_ended() && state.is_queued &&
        RequestQuota::Outranks(newcomer.request.tenant, newcomer.request.urgency, other.tenant,
                               other.urgency) &&
        RequestQuota::RankOf(other.urgency) >= RequestQuota::RankOf(last->request.urgency)) {
      last = &state;
    }
  }
  Shed(last->handle(), quota_.QueueFull(Clock::now() - last->queued_at));
}

void Engine::ShedOverdue() {
  const Duration max_time = options_.max_queue_time;
  if (max_time == Duration::max()) return;
  const TimePoint now = Clock::now();
  for (const auto& [handle, state] : scheduler_->requests()) {
    if (now - state.queued_at <= max_time) break;
    if (state.has_ended() || !state.is_queued) continue;
    Shed(handle,
         Overloaded("the request has been queued for longer than --max-queue-time", max_time));
  }
}

void Engine::Shed(RequestHandle handle, absl::Status why) {
  scheduler_->Abort(handle, std::move(why));
  const std::lock_guard lock(mutex_);
  ++num_refused_;
}

void Engine::UpdateQuota(std::span<RequestState* const> updated) {
  quota_.ClearQueued();
  for (const Sequence* sequence : scheduler_->sequences()) {
    if (sequence->state != SequenceState::kWaiting) continue;
    const RequestState& state = scheduler_->requests().at(sequence->request);
    if (!state.is_queued) continue;
    quota_.NoteQueued(sequence->tenant, state.request.urgency, state.queued_at,
                      /*is_first_of_call=*/sequence->place.in_call == 0);
  }
  for (const RequestState* state : updated) {
    if (state->has_ended()) quota_.Remove(state->owner());
  }
}

bool Engine::is_full() const {
  const std::lock_guard lock(mutex_);
  return !quota_.HasRoom({});
}

void Engine::Close(int priority) {
  const std::lock_guard lock(mutex_);
  closed_priority_ = std::min(closed_priority_, priority);
  tasks_.Post([this, priority] {
    for (const auto& [handle, state] : scheduler_->requests()) {
      if (state.request.urgency.priority >= priority) scheduler_->Abort(handle, ShuttingDown());
    }
  });
}

void Engine::Confirm(RequestHandle handle, int choice, int num_tokens) {
  PostAnswer({handle, choice, num_tokens, /*stops=*/false});
}

void Engine::StopAt(RequestHandle handle, int choice, int num_tokens) {
  PostAnswer({handle, choice, num_tokens, /*stops=*/true});
}

// An answer may come for every token. A task for each would allocate, so they share one.
void Engine::PostAnswer(const Answer& answer) {
  const std::lock_guard lock(mutex_);
  if (answers_.empty()) tasks_.Post([this] { TakeAnswers(); });
  answers_.push_back(answer);
}

void Engine::TakeAnswers() {
  const std::lock_guard lock(mutex_);
  for (const auto& [handle, choice, num_tokens, stops] : answers_) {
    if (stops) {
      scheduler_->StopAt(handle, choice, num_tokens);
    } else {
      scheduler_->Confirm(handle, choice, num_tokens);
    }
  }
  answers_.clear();
}

void Engine::FinishEarly(RequestHandle handle) {
  tasks_.Post([this, handle] { scheduler_->FinishEarly(handle); });
}

void Engine::ResumeExport(RequestHandle handle) {
  tasks_.Post([this, handle] { scheduler_->ResumeExport(handle); });
}

void Engine::AddResiduals(RequestHandle handle, Residuals residuals) {
  tasks_.Post([this, handle, residuals = std::move(residuals)]() mutable {
    scheduler_->AddResiduals(handle, std::move(residuals));
  });
}

}  // namespace kvrelay
