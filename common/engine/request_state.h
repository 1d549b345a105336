// The scheduler's record of one request.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "common/base/clock.h"
#include "common/engine/request.h"
#include "common/engine/sequence.h"
#include "common/engine/token_counter.h"
#include "common/engine/update.h"
#include "common/runtime/speculation/grammar_cursor.h"

namespace kvrelay {

// What a sampled token will add to the engine's totals, once it is certain to stay.
struct UnconfirmedToken {
  std::optional<Duration> gap;  // The time since the choice's token before it.
  bool is_accepted_draft = false;
  int num_runs = 0;  // How often the model has been run on it.
};

// One sequence of a request. A task that does not generate has exactly one.
struct Choice {
  Sequence sequence;
  // An element for each of the sequence's last `num_unconfirmed` tokens.
  std::vector<UnconfirmedToken> unconfirmed;
  // Whether its output ends with the last token, unless the caller stops it at an earlier one.
  bool has_final_token = false;
  bool has_ended = false;
  // Whether its grammar has been found to allow no next token. It then waits for the caller, who
  // may yet stop it at an unconfirmed token.
  bool is_at_dead_end = false;
  std::optional<TimePoint> last_token_time;
  TokenCounter counter;  // Used only with a window, since nothing else outgrows the context.
};

struct RequestState {
  Request request;
  TimePoint queued_at = Clock::now();
  bool is_queued = true;      // No work on its prompt has begun.
  bool was_declined = false;  // Its source has left the prompt to this worker.
  // The leading tokens that the lower tiers have. Absent if there are no such tiers.
  std::optional<int> num_stored_tokens;
  // The prompt is computed once, as choice 0. The other choices are forked from it after that.
  bool is_forked = false;
  bool finishes_early = false;
  std::deque<Choice> choices;  // A deque, because the planner points to the sequences.
  int num_resumed_tokens = 0;
  // With a grammar, each choice's place in it. That is past the choice's resumed tokens from the
  // start. StopAt() does not move it back, since a choice that has been stopped samples no more.
  std::vector<GrammarCursor> cursors;

  // What the caller will be told next, and the pages that it is to be given with that.
  RequestUpdate update;
  std::shared_ptr<PageTable> pages_to_pin;

  RequestHandle handle() const { return update.handle; }
  RequestOwner owner() const { return {request.tenant, CallKeyOf(request.id)}; }
  bool has_ended() const { return update.outcome.has_value(); }
  int num_input_tokens() const { return update.usage.num_prompt_tokens; }
  // The index of the first token that the penalties count as output. Only for a GenerateTask.
  int first_penalised() const {
    return num_input_tokens() - request.generate()->num_earlier_output_tokens;
  }
  // Null if the request has no grammar.
  GrammarCursor* CursorOf(int choice) { return cursors.empty() ? nullptr : &cursors[choice]; }
  Duration age() const { return Clock::now() - request.arrival; }
};

}  // namespace kvrelay
