#pragma once

#include <absl/status/status.h>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "common/engine/batch_planner.h"
#include "common/engine/kv_source.h"
#include "common/engine/limits.h"
#include "common/engine/request_state.h"
#include "common/engine/totals.h"
#include "common/kv/kv_manager.h"
#include "common/runtime/step.h"

namespace kvrelay {

// The runner's input, and what the engine must know about it.
struct StepPlan : StepInput {
  // An export in the pass. Once the pass has stored a layer, the export's first `num_tokens` tokens
  // have their KV in that layer.
  struct Export {
    RequestHandle request;
    int num_tokens;
    LayerRange layers;  // The pass may have other layers too, for other sequences.
  };
  std::vector<Export> exports;
  // Whether any request arrived, ended, was admitted or runs in this round. If not, the engine may
  // sleep until another thread posts a task.
  bool has_progress = false;
};

// The published pages of a sequence that has ended, which the lower tiers are to keep.
struct PrefixToSave {
  std::shared_ptr<PageTable> table;
  std::vector<Token> tokens;
  CacheScope scope;
  int num_stored_tokens = 0;
};

// What the engine must act on after an update.
struct StepEvents {
  // Requests that were admitted to load from the lower tiers. Each needs a FinishLoad() later.
  std::vector<const RequestState*> loads;
  std::vector<PrefixToSave> saves;
  // Requests that were admitted to import their prompt. Each needs a FinishImport() later.
  std::vector<const RequestState*> imports;
  // Requests that have just run the last of the residuals that they were given.
  std::vector<RequestHandle> out_of_residuals;
  // Requests whose `update` is to be sent. The engine first moves `pages_to_pin` into it.
  std::vector<RequestState*> updates;
};

// Owns the requests and their sequences, and is the only code that changes them. It has no threads,
// does no I/O and touches no KV: it says what to do in a plan, and learns the result from an
// output.
//
//   do {
//     events = scheduler.Update(runner.Submit(scheduler.Schedule()));
//     ...
//     scheduler.ClearEvents();
//   } while (scheduler.is_in_step());
//
// A plain decode step is one such round. Other steps have up to two shorter rounds before their
// forward pass:
//  1. If requests came, went or were admitted, a round that only moves KV. Callers and hand-offs
//     then need not wait for the pass.
//  2. If the step may speculate, a round that asks for drafts. They get pages only once their
//     number is known.
//
// Not thread-safe: it belongs to the engine thread. A method that takes a handle does nothing if
// that request has ended. None of those methods may be called while is_in_step().
class Scheduler {
 public:
  // A sequence gets at most `max_drafts` drafts in a step. scheduler_overlap.cc explains
  // `overlaps`. `kv` must outlive the scheduler.
  Scheduler(KvManager& kv, const EngineLimits& limits, StepBudget budget, int max_drafts = 0,
            ReleaseMemoryFn release_memory = nullptr, bool overlaps = false);

  // --- Requests (scheduler.cc) ---

  // The request must be valid, and its handle greater than all earlier ones. If it has a grammar,
  // `cursors` has an element for each choice, which is past that choice's resumed tokens.
  // `num_stored_tokens` is as in RequestState.
  void Add(RequestHandle handle, Request request, std::vector<GrammarCursor> cursors = {},
           std::optional<int> num_stored_tokens = std::nullopt);
  void Abort(RequestHandle handle, absl::Status status);

  // Says that the first `num_tokens` of a loading sequence are in place.
  void FinishLoad(RequestHandle handle, int num_tokens);
  // Gives an import or an export more tokens of a shared prompt to run.
  void AddResiduals(RequestHandle handle, Residuals residuals);
  bool HasResiduals(RequestHandle handle);
  // Whatever did not arrive is still missing, and is computed here like any prompt.
  void FinishImport(RequestHandle handle, const ImportResult& result, Duration elapsed);
  // Says that the caller of an export has written the history that it offered.
  void ResumeExport(RequestHandle handle);

  // --- Steps (scheduler_step.cc) ---

  // Plans the next round. The result is valid until the next call.
  const StepPlan& Schedule();
  // Takes the runner's output for that plan, and moves the logprobs out of it.
  const StepEvents& Update(StepOutput& output);
  // Moves the queued KV ops and the released draft ids into `input`. Schedule() ends with this, and
  // a ReleaseMemoryFn may call it earlier.
  void TakePending(StepInput& input);
  // Forgets what the events reported, and the requests that they ended.
  void ClearEvents();
  bool is_in_step() const { return round_ != Round::kNone; }

  // --- Generated tokens (scheduler_output.cc). Engine has the same three methods. ---

  void Confirm(RequestHandle handle, int choice, int num_tokens);
  void StopAt(RequestHandle handle, int choice, int num_tokens);
  void FinishEarly(RequestHandle handle);

  // In order of arrival. An ended request stays until its last update has been cleared.
  const std::map<RequestHandle, RequestState>& requests() const { return requests_; }
  std::span<Sequence* const> sequences() const { return planner_.sequences(); }
  const EngineTotals& totals() const { return totals_; }
  int64_t num_preemptions() const { return planner_.num_preemptions(); }
  const PromptPacer& pacer() const { return planner_.pacer(); }

 private:
  // The class comment describes the rounds. kNone is the time between two steps.
  enum class Round { kNone, kAdmission, kDrafts, kPass };

  // scheduler.cc
  RequestState* FindLive(RequestHandle handle);
  void NoteAdmission(RequestState& state, Sequence& sequence);
  void TakeImport(Sequence& sequence, const ImportResult& result);
  void FitRopeFactors(Sequence& sequence);
  static void Advance(Sequence& sequence, int num_tokens);
  void ApplyEdit(Sequence& sequence);
  void Retire(RequestState& state, Sequence& sequence);
  void EndIfComputed(RequestState& state, Choice& choice);
  void EndChoice(RequestState& state, Choice& choice);
  void EndRequest(RequestState& state, absl::Status outcome);

  // scheduler_state.cc, which has what only hybrids need
  absl::Status SetUpState(const Request& request, Sequence& sequence) const;
  SnapshotKind SnapshotAt(const Sequence& sequence, int num_tokens) const;
  void PlanStateRuns(const Work& work);
  void NoteStateWritten(Sequence& sequence, int num_tokens);
  void RestartIfStateIsAhead(Sequence& sequence);
  int MaxUnconfirmedTokens(const Request& request, const Sequence& sequence) const;

  // scheduler_step.cc
  static SampleRequest NextTokenSample(RequestState& state, const Choice& choice, int row);
  static void AddSamples(RequestState& state, const Sequence& sequence, int index, int row,
                         std::vector<SampleRequest>& samples);
  void PlanBatch();
  bool PlanDraftRequests();
  void PlanPass();
  void ReserveDrafts(std::span<const DraftTree> trees);
  void TakePassOutput(StepOutput& output);
  void TakeSharedOutput(RequestState& state, int num_tokens, Residuals residuals);
  void CountPass(Duration elapsed);
  void CollectUpdates();

  // scheduler_overlap.cc
  void KeepToStartedPass();
  bool MayGoOn(const Sequence& sequence) const;
  bool CanRunAhead(const Sequence& sequence) const;
  void PlanRunningAhead();

  // scheduler_output.cc
  void TakeSamples(RequestState& state, Choice& choice, std::span<SampleResult> samples);
  void TakeDrafts(RequestState& state, Choice& choice, const DraftTree& drafts,
                  std::span<SampleResult> samples);
  void TakeFailedSample(RequestState& state, Choice& choice, const SamplingPoint& point);
  void Fork(RequestState& state);
  bool ResumeChoice(RequestState& state, Choice& choice);
  void AppendToken(RequestState& state, Choice& choice, SampleResult& sample);
  void ConfirmTokens(Choice& choice, int count);
  void Settle(RequestState& state, Choice& choice);

  KvManager& kv_;
  const EngineLimits limits_;
  const int max_drafts_;
  const bool overlaps_;
  std::map<RequestHandle, RequestState> requests_;
  BatchPlanner planner_;
  EngineTotals totals_;
  bool have_requests_changed_ = false;  // Some have come or gone since the last Update().
  DraftId last_draft_id_ = kNoDraftId;

  Round round_ = Round::kNone;  // The latest round that was planned, or kNone between steps.
  BatchPlan batch_;
  std::vector<Work*> drafted_work_;  // The work of each draft request.
  int64_t num_passes_ = 0;
  bool is_pass_started_ = false;  // Whether this step's pass was started in the one before.
  bool may_run_ahead_ = false;    // Unless the next step is known to need another kind of pass.
  StepPlan plan_;
  StepEvents events_;
};

}  // namespace kvrelay
