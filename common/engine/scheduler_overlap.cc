// Overlapped steps. While all sequences are decoding, the next pass is known but for its tokens,
// which the device has as soon as it has sampled them. So each plan lets the runner start the next
// pass too. The next step is planned as usual, and then takes over that pass in place of starting
// one. Only its samples are new, so grammars and penalties still see every earlier token.
//
// Nothing has to be undone if a sequence ends or is preempted in between: its row goes unused, and
// has written to a slot that holds nothing yet. A recurrent state has no such slot, so the steps of
// a hybrid do not overlap.
#include <algorithm>

#include "common/engine/scheduler.h"

namespace kvrelay {

// If some of the planned work has been started, the rest waits for the next step.
void Scheduler::KeepToStartedPass() {
  const auto is_new = [this](const Work& work) {
    const Sequence& sequence = *work.sequence;
    return sequence.started.pass != num_passes_ ||
           sequence.started.index != sequence.num_computed || sequence.num_missing() != 1;
  };
  is_pass_started_ = !std::ranges::all_of(batch_.work, is_new);
  const bool leaves_work = is_pass_started_ && std::erase_if(batch_.work, is_new) > 0;
  may_run_ahead_ = overlaps_ && !leaves_work;
}

// Whether the sequence may have a token to run after the one that it samples in this step.
bool Scheduler::MayGoOn(const Sequence& sequence) const {
  if (!sequence.wants_logits) return false;
  const RequestState& state = requests_.at(sequence.request);
  return state.request.keep == Keep::kSnapshot ||
         sequence.size() + 1 - state.num_input_tokens() < state.request.generate()->stop.max_tokens;
}

// Whether that token needs nothing but the next slot.
bool Scheduler::CanRunAhead(const Sequence& sequence) const {
  const RequestState& state = requests_.at(sequence.request);
  const GenerateTask& task = *state.request.generate();
  const bool has_one_next_token =
      state.is_forked || (task.num_choices == 1 && task.resumed.empty());
  const bool keeps_factors =
      sequence.provenance.has_long_factors || sequence.size() < limits_.original_context;
  return has_one_next_token && keeps_factors && sequence.size() < sequence.horizon &&
         sequence.num_wanted_slots() < limits_.max_tokens();
}

// Either all sequences that may go on run ahead, or none. They take only pages that are available.
void Scheduler::PlanRunningAhead() {
  ++num_passes_;
  if (!may_run_ahead_ || plan_.samples.size() > Sampler::kMaxStarted) return;
  const auto allows = [this](const Work& work) {
    const Sequence& sequence = *work.sequence;
    return sequence.state == SequenceState::kRunning && sequence.num_missing() == 1 &&
           sequence.first_unscored == Sequence::kNoLimit &&
           (!MayGoOn(sequence) || CanRunAhead(sequence));
  };
  const auto reserve = [this](const Work& work) {
    const Sequence& sequence = *work.sequence;
    const int num_new = sequence.num_wanted_slots() + 1 - sequence.table->num_tokens();
    return !MayGoOn(sequence) || sequence.table->Reserve(num_new) == Grant::kOk;
  };
  if (!std::ranges::all_of(batch_.work, allows) || !std::ranges::all_of(batch_.work, reserve))
    return;

  int row = 0;
  for (size_t i = 0; i < batch_.work.size(); ++i) {
    Sequence& sequence = *batch_.work[i].sequence;
    if (!MayGoOn(sequence)) continue;
    plan_.sequences[i].runs_ahead = true;
    sequence.started = {.pass = num_passes_, .row = row++, .index = sequence.size()};
  }
}

}  // namespace kvrelay
