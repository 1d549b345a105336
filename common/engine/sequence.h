#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "common/base/token.h"
#include "common/engine/urgency.h"
#include "common/kv/kv_cache.h"
#include "common/kv/kv_edit.h"
#include "common/kv/snapshot.h"

namespace kvrelay {

// Counts up in order of arrival.
using JobId = uint64_t;

struct DraftState;
struct TenantQueue;

// Where a track stands, as FairOrder last worked it out. Both places count from 0.
struct QueuePlace {
  TenantQueue* queue = nullptr;
  int in_tenant = 0;
  int in_request = 0;

  bool is_head() const { return in_tenant == 0; }
};

enum class SequenceState {
  kWaiting,    // holds no pages
  kImporting,  // a transfer is filling its pages
  kExporting,  // runs while a transfer reads its pages
  kRunning,    // the only state in which it can be preempted
};

// One sequence of tokens, whose KV is catching up with them. A prompt, a choice being generated
// and a choice being recomputed after preemption differ only in how far behind they are.
struct Sequence {
  static constexpr int kNoLimit = std::numeric_limits<int>::max();

  JobId job = 0;
  int choice = 0;
  // As its job's Urgency and JobOwner say.
  int priority = 0;
  int level = 0;
  Tenant tenant = kNoTenant;
  RequestKey request = kSoleJob;
  QueuePlace place;
  std::vector<Token> tokens;
  int num_computed = 0;  // tokens that have had their KV computed

  SequenceState state = SequenceState::kWaiting;
  std::shared_ptr<PageTable> kv;  // null while waiting; shared with a PinnedPages during a transfer
  std::shared_ptr<DraftState> drafts;  // from its first draft until it loses its pages

  bool wants_logits = true;  // of its last token
  // Until its prompt has been scored, every token from this one on needs logits.
  int first_unscored = kNoLimit;
  // Choices that will grow from it. Admission leaves a spare page for each.
  int num_branches = 1;
  // If its first admission finds at least this many tokens to import, it starts out importing.
  std::optional<int> import_min;
  int import_end = kNoLimit;  // no later token can be imported
  // Whether its KV may enter the prefix cache: only if this worker would compute the same bits.
  bool is_publishable = true;

  // Where admission finds its first `num_base_slots`: in a session, or where preemption put them.
  KvHandle base;
  int num_base_slots = 0;
  Provenance provenance;
  std::shared_ptr<const Embeddings> embeddings;

  // With a window, it computes up to the token at `horizon`, and then drops a frame. `tokens` keeps
  // the dropped ones, which follow the sinks.
  std::optional<Window> window;
  int horizon = kNoLimit;
  int num_dropped = 0;
  // Applied once it has caught up.
  const KvEdit* edit = nullptr;

  int num_missing() const { return static_cast<int>(tokens.size()) - num_computed; }
  // The slots that hold KV, and those that will before its next edit.
  int num_slots() const { return num_computed - num_dropped; }
  int num_wanted_slots() const { return std::min<int>(tokens.size(), horizon) - num_dropped; }

  CacheScope cache_scope() const { return {tenant, provenance.has_long_factors}; }

  bool awaits_edit() const {
    return state == SequenceState::kRunning &&
           (num_missing() > 0 ? num_computed == horizon : !!edit);
  }

  // How many of the next `count` tokens need logits. They are the last ones.
  int NumLogitRows(int count) const {
    if (first_unscored != kNoLimit)
      return std::clamp(num_computed + count - first_unscored, 0, count);
    return wants_logits && count == num_missing() ? 1 : 0;
  }

  // The tokens whose KV may come from elsewhere: one that needs logits must be run here.
  std::span<const Token> reusable_tokens() const {
    const int size = static_cast<int>(tokens.size()) - (wants_logits ? 1 : 0);
    return std::span(tokens).first(std::min({size, horizon, first_unscored}));
  }

  // Lets go of its pages, so that it waits to be admitted again.
  void DropPages() {
    state = SequenceState::kWaiting;
    kv.reset();
    drafts.reset();
    num_computed = 0;
  }

  // Records that the KV of `count` more tokens is in place.
  void Advance(int count) {
    num_computed += count;
    if (!is_publishable) return;
    kv->Publish(std::span(tokens).first(std::min(num_computed, provenance.num_derived)),
                cache_scope());
  }
};

}  // namespace kvrelay
