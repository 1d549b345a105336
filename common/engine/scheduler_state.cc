// What the scheduler does for a hybrid's recurrent state. A state cannot be cut back, so a sequence
// that must go back starts again, from the nearest snapshot in the prefix cache.
#include <algorithm>
#include <vector>

#include "common/base/check.h"
#include "common/base/status.h"
#include "common/engine/scheduler.h"
#include "common/engine/validate.h"

namespace kvrelay {

absl::Status Scheduler::SetUpState(const Request& request, Sequence& sequence) const {
  if (!kv_.is_hybrid()) return absl::OkStatus();
  const bool generates = request.generate() != nullptr;
  sequence.snapshots = SnapshotPoints::ForInput(sequence.size(), generates, limits_);

  const int num_reused = std::min<int>(sequence.num_base_slots, sequence.reusable_tokens().size());
  if (num_reused > 0 && (!sequence.base || sequence.base->num_state_tokens() != num_reused)) {
    // After an injection, the request still has the embeddings of what is now its history.
    std::vector<Token> inputs = sequence.tokens;
    if (sequence.embeddings) {
      for (const int index : sequence.embeddings->indices) inputs[index] = 0;
    }
    KVRELAY_RETURN_IF_ERROR(RequireKnownTokens(inputs));
    sequence.base.reset();
    sequence.num_base_slots = 0;
    sequence.provenance = {.has_long_factors = sequence.provenance.has_long_factors};
    if (sequence.embeddings) sequence.provenance.NoteEmbeddingAt(sequence.embeddings->indices[0]);
  }
  // A hand-off carries one state. If it ends at the prompt's snapshot, both workers can keep that.
  if (generates && sequence.snapshots.prompt > 0) sequence.fetch_end = sequence.snapshots.prompt;
  return absl::OkStatus();
}

SnapshotKind Scheduler::SnapshotAt(const Sequence& sequence, int num_tokens) const {
  if (sequence.provenance.NumShareable(num_tokens) < num_tokens) return SnapshotKind::kNone;
  return sequence.snapshots.KindAt(num_tokens, limits_);
}

void Scheduler::PlanStateRuns(const Work& work) {
  if (!kv_.is_hybrid()) return;
  const Sequence& sequence = *work.sequence;
  StateTable& state = sequence.table->state();
  KVRELAY_CHECK(state.num_tokens() == sequence.num_slots());
  state.PlanPass(work.num_tokens, limits_.page_size,
                 [&](int num_tokens) { return SnapshotAt(sequence, num_tokens); });
  if (!work.drafts) return;
  for (const DraftTree::Node& node : work.drafts->nodes()) state.PlanDraft(node.parent);
}

// Says that a pass or a transfer has taken the state past the next `num_tokens`.
void Scheduler::NoteStateWritten(Sequence& sequence, int num_tokens) {
  if (!kv_.is_hybrid() || num_tokens == 0) return;
  sequence.table->state().NoteWritten(sequence.num_slots() + num_tokens);
}

// For a sequence that has just taken back tokens that it had run.
void Scheduler::RestartIfStateIsAhead(Sequence& sequence) {
  if (!kv_.is_hybrid() || !sequence.table) return;
  if (sequence.table->state().num_tokens() != sequence.num_slots()) planner_.DropPages(sequence);
}

// A sequence that leaves no snapshots would have to go back too far after a late stop. If its state
// is to be kept, it therefore does not run ahead.
int Scheduler::MaxUnconfirmedTokens(const Request& request, const Sequence& sequence) const {
  const bool cannot_go_back = kv_.is_hybrid() && request.keep == Keep::kSnapshot &&
                              sequence.provenance.NumShareable(sequence.size()) < sequence.size();
  return cannot_go_back ? 1 : request.generate()->max_unconfirmed_tokens;
}

}  // namespace kvrelay
