#pragma once

#include <algorithm>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "common/base/token.h"
#include "common/engine/snapshot_points.h"
#include "common/engine/update.h"
#include "common/engine/urgency.h"
#include "common/kv/kv_edit.h"
#include "common/kv/page_table.h"
#include "common/kv/snapshot.h"
#include "common/model/layer_range.h"
#include "common/runtime/residuals.h"
#include "common/runtime/speculation/draft_request.h"

namespace kvrelay {

struct TenantQueue;

// Where a sequence stands, as FairOrder last worked it out. Both places count from 0.
struct QueuePlace {
  TenantQueue* queue = nullptr;
  int in_tenant = 0;
  int in_call = 0;

  // The head of a tenant's queue is its first sequence.
  bool is_head() const { return in_tenant == 0; }
};

// A sequence's row in a pass that was started ahead of its step.
struct StartedRow {
  int64_t pass = -1;  // The number of passes that had been planned by then.
  int row = 0;
  int index = 0;  // Of the token that it runs.
};

enum class SequenceState {
  kWaiting,    // It holds no pages.
  kLoading,    // The prefix cache's lower tiers are filling its pages.
  kImporting,  // A transfer is filling its pages. It runs only if the prompt is shared.
  kExporting,  // It runs while a transfer reads its pages.
  kRunning,    // It runs. Only in this state can it be preempted.
};

// One sequence of tokens, whose KV is catching up with them. A prompt, a choice that is being
// generated and a choice that is being recomputed after preemption differ only in how far behind
// their KV is. Only the Scheduler and its BatchPlanner change a sequence.
struct Sequence {
  static constexpr int kNoLimit = std::numeric_limits<int>::max();

  // --- Its place in the order ---
  RequestHandle request = 0;
  int choice = 0;
  int priority = 0;
  int level = 0;
  Tenant tenant = kNoTenant;
  CallKey call = kNoCall;
  QueuePlace place;

  // --- What is to be computed ---
  std::vector<Token> tokens;
  std::shared_ptr<const Embeddings> embeddings;
  // Whether a token is to be sampled after the last one.
  bool wants_logits = false;
  // While its prompt is being scored, every token from this one on needs logits.
  int first_unscored = kNoLimit;
  // The number of choices that will grow from it. Admission leaves a spare page for each.
  int num_branches = 0;
  // An edit to apply once the KV has caught up.
  const KvEdit* edit = nullptr;
  // A sequence with a window is computed up to the token at `horizon`, and then drops a frame of
  // KV. `tokens` keeps the dropped tokens, which come after the window's sinks.
  std::optional<Window> window;
  int horizon = kNoLimit;
  int num_dropped = 0;
  // In a shared prompt: the layers that are computed here. Without the first, only the tokens whose
  // residuals have arrived can run.
  LayerRange layers;
  Residuals residuals;
  int max_step_tokens = kNoLimit;
  SnapshotPoints snapshots;        // Only for a hybrid.
  int first_kept_slot = kNoLimit;  // See Request::FirstKeptSlot().

  // --- Where its KV may come from ---
  // Holds the KV of the first `num_base_slots`. It is a session's, or was swapped out on
  // preemption.
  KvHandle base;
  int num_base_slots = 0;
  // The lower tiers probably have the tokens before this one. Any that the pool lacks are loaded
  // into it first, and the sequence is then admitted again.
  int load_end = 0;
  // If its first admission finds at least this many tokens to import, it starts out importing.
  std::optional<int> import_min;
  int import_end = kNoLimit;  // No token from this one on can be imported.
  int reuse_end = kNoLimit;   // No token from this one on can be imported or taken from a cache.
  int fetch_end = kNoLimit;   // A source is asked for no token from this one on.

  // --- How far it has got ---
  SequenceState state = SequenceState::kWaiting;
  std::shared_ptr<PageTable> table;  // Null while it waits. A transfer's PinnedPages shares it.
  int num_computed = 0;  // The tokens whose KV has been computed, dropped ones included.
  Provenance provenance;
  // A transfer writes the layers with a sliding window only from this slot on.
  int first_transferred_window_slot = 0;
  DraftId draft_id = kNoDraftId;  // Set from its first drafts until it loses its pages.
  StartedRow started;             // Reset when it loses its pages.
  // The number of last tokens that the caller may still take back. See Engine::StopAt().
  int num_unconfirmed = 0;
  // Whether it must not go on until the caller has answered for those tokens.
  bool is_paused = false;

  int size() const { return static_cast<int>(tokens.size()); }
  int num_missing() const { return size() - num_computed; }
  // The slots that hold KV now, and those that will before the window next moves.
  int num_slots() const { return num_computed - num_dropped; }
  int num_wanted_slots() const { return std::min(size(), horizon) - num_dropped; }
  // The tokens whose KV has been computed, and that the caller cannot take back.
  int num_final() const { return std::min(num_computed, size() - num_unconfirmed); }
  int num_runnable() const {
    if (layers.has_first()) return num_wanted_slots() - num_slots();
    return std::max(0, residuals.tokens.end - num_computed);
  }
  bool is_export() const { return import_end != kNoLimit; }
  bool is_transferring() const {
    return state == SequenceState::kLoading || state == SequenceState::kImporting;
  }
  // Whether it can do nothing until a transfer has made progress.
  bool awaits_import() const {
    return is_transferring() && (layers.has_first() || residuals.empty());
  }
  // A prompt needs part of the step's token budget. A sequence that lacks one token does not.
  bool is_prompt() const { return num_runnable() > 1; }
  // A stream gets a token in each step.
  bool is_stream() const { return wants_logits && num_missing() == 1; }

  // Whether its KV must be edited before it can go on: by `edit`, or to move its window.
  bool awaits_edit() const {
    if (state != SequenceState::kRunning || is_paused) return false;
    return num_missing() > 0 ? num_computed == horizon : edit != nullptr;
  }

  // How many of the next `count` tokens need logits. They are the last ones.
  int NumLogitRows(int count) const {
    if (first_unscored != kNoLimit) {
      return std::clamp(num_computed + count - first_unscored, 0, count);
    }
    return wants_logits && count == num_missing() ? 1 : 0;
  }

  // The tokens whose KV may come from elsewhere. A token that needs logits must be run here.
  std::span<const Token> reusable_tokens() const {
    return std::span(tokens).first(
        std::min({size() - (wants_logits ? 1 : 0), horizon, first_unscored, reuse_end}));
  }
  int num_importable() const {
    return std::min({static_cast<int>(reusable_tokens().size()), import_end, fetch_end});
  }
  int num_loadable() const {
    return provenance.NumMatchable(std::min<int>(load_end, std::ssize(reusable_tokens())));
  }
};

}  // namespace kvrelay
