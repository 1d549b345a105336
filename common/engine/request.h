// What an engine can be asked to do. A request is an input, one task, and what to keep afterwards.
// inference.proto describes the fields that callers set.
#pragma once

#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "common/base/clock.h"
#include "common/base/grammar.h"
#include "common/base/tenant.h"
#include "common/base/token.h"
#include "common/engine/urgency.h"
#include "common/kv/kv_edit.h"
#include "common/kv/snapshot.h"
#include "common/model/layer_range.h"
#include "kernels/sampler.h"

namespace kvrelay {

class KvSource;

// The tokens whose KV a task needs, and the places where that KV may be found.
struct Input {
  std::vector<Token> tokens;
  // The inputs for the new tokens that are kNoToken. May be null.
  std::shared_ptr<const Embeddings> embeddings;

  // The first `num_history_tokens` of `tokens` are those of `history`, and reuse its KV.
  std::shared_ptr<const Snapshot> history;
  int num_history_tokens = 0;
  // Whether the new tokens follow the history directly, even if it ends in a gap of positions.
  bool closes_gap = false;

  // Another worker that may compute the KV. If it is null, all KV is computed here.
  KvSource* source = nullptr;

  // The provenance that the KV of `tokens` will have.
  Provenance provenance() const;
};

// The engine never gives kToolCalls. It replaces kStop for an answer that has turned out to call
// tools.
enum class FinishReason { kNone, kStop, kLength, kToolCalls };

// The rules that end a choice and can be checked on token ids alone.
struct StopRules {
  static constexpr int kNoLimit = std::numeric_limits<int>::max();

  int max_tokens = kNoLimit;
  int min_tokens = 0;
  // The engine adds nothing to these, so they must include the model's end-of-sequence tokens.
  std::vector<Token> tokens;
  std::vector<std::vector<Token>> sequences;

  // Says whether a choice ends with the last token of `output`, which is all that it has generated.
  FinishReason Check(std::span<const Token> output) const;
};

// The part of a choice that a caller has already received from a worker that is gone.
struct ResumedChoice {
  std::vector<Token> tokens;
  bool has_finished = false;
};

// Samples `num_choices` continuations of the input.
struct GenerateTask {
  SamplingParams sampling;
  StopRules stop;
  int num_choices = 1;
  std::optional<int> num_logprobs;
  // Also reports the logprobs of the input, as a ScoreTask does.
  bool scores_input = false;
  // Empty, or one element for each choice.
  std::vector<ResumedChoice> resumed;
  // How many of the input's last tokens the penalties count as output.
  int num_earlier_output_tokens = 0;
  // Set this if the caller has stop rules of its own, such as stop strings. It must then answer
  // every token with Engine::Confirm() or Engine::StopAt(). The engine runs ahead of the answers,
  // but does nothing that it could not take back.
  bool needs_confirmation = false;
  // A choice pauses while the caller has yet to answer for this many of its tokens.
  int max_unconfirmed_tokens = 64;
  // If set, each choice samples only the tokens that this allows after its output so far.
  std::shared_ptr<const Grammar> grammar;
};

// Reports the logprob of each input token after the first. The whole input is computed here, even
// if it is cached.
struct ScoreTask {
  int num_logprobs = 0;
};

// In the layers with a sliding window, a sequence normally keeps only its window. A task whose
// caller reads or writes the pages can have it keep all from `first_kept_slot` on.
inline constexpr int kOnlyWindow = std::numeric_limits<int>::max();

// Brings the input's KV into the pool: from the history, the prefix cache, the source or the model.
struct FillTask {
  int first_kept_slot = kOnlyWindow;
};

// Fills, and then edits the KV.
struct EditTask {
  KvEdit edit;
};

// The last two tasks serve transfers. Each gives the caller the sequence's pages, in
// RequestUpdate::pages, as soon as the request is admitted.

// Fills while the caller reads the pages. KvExport is the way to use it.
struct ExportTask {
  // The caller can write the KV of this many leading tokens, if the prefix cache lacks it.
  int num_offered_tokens = 0;
  Provenance provenance;
  // In a shared prompt, the layers to compute for the tokens that are not cached. Without the
  // first, the caller supplies the residuals of every token after the offered ones, with
  // Engine::AddResiduals(). Without the last, it gets those of the tokens that are computed.
  LayerRange layers;
  // If positive, a step computes at most this many tokens, so that the next worker can start early.
  int max_step_tokens = 0;
  int first_kept_slot = 0;
};

// Waits its turn for unwritten pages, and has no input. Engine::ReservePages() is the way to use
// it.
struct ReserveTask {
  int num_pages = 0;
  int first_kept_slot = 0;  // A multiple of the page size. No window page lies before it.
};

using Task = std::variant<GenerateTask, ScoreTask, FillTask, EditTask, ExportTask, ReserveTask>;

// What outlives a request, besides the pages that it leaves in the prefix cache.
enum class Keep {
  kNothing,
  kSnapshot,  // The last update carries the KV of the input and the output. Needs a single choice.
};

struct Request {
  // Requests with the same id came in one call, and share that call's place in the queue.
  std::string id;
  std::string traceparent;  // Empty, or valid.
  TimePoint arrival = Clock::now();
  Tenant tenant = kNoTenant;
  Urgency urgency;

  Input input;
  Task task;
  // With a window, the sequence drops its middle frames as it grows.
  std::optional<Window> window;
  Keep keep = Keep::kNothing;

  template <typename T>
  bool is() const {
    return std::holds_alternative<T>(task);
  }
  // The slot from which the sequence keeps its window pages, or kOnlyWindow. It keeps all of them
  // if they are to be edited, or if its tokens could not bring them back.
  int FirstKeptSlot() const;
  // Null unless the task is to generate.
  const GenerateTask* generate() const { return std::get_if<GenerateTask>(&task); }
};

}  // namespace kvrelay
