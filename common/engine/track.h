#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "common/base/token.h"
#include "common/kv/kv_cache.h"

namespace kvrelay {

// Counts up in order of arrival.
using JobId = uint64_t;

enum class TrackState {
  kWaiting,    // holds no pages
  kImporting,  // a transfer is filling its pages
  kExporting,  // runs while a transfer reads its pages
  kRunning,    // the only state in which it can be preempted
};

// One sequence of tokens, whose KV is catching up with them. A prompt, a choice being generated
// and a choice being recomputed after preemption differ only in how far behind they are.
struct Track {
  JobId job = 0;
  int choice = 0;
  std::vector<Token> tokens;
  int num_computed = 0;  // tokens whose KV is in place

  TrackState state = TrackState::kWaiting;
  std::shared_ptr<Sequence> kv;  // null while waiting; shared with a PageLoan during a transfer

  bool wants_logits = true;  // of its last token
  // Choices that will grow from it. Admission leaves a spare page for each.
  int num_branches = 1;
  // If its first admission finds at least this many tokens to import, it starts out importing.
  std::optional<int> import_min;
  // Whether its KV may enter the prefix cache: not if it was converted on its way here.
  bool is_publishable = true;

  int num_missing() const { return static_cast<int>(tokens.size()) - num_computed; }

  // The tokens whose KV may come from elsewhere: logits need the last one to be run here.
  std::span<const Token> reusable_tokens() const {
    return std::span(tokens).first(tokens.size() - (wants_logits ? 1 : 0));
  }

  // Records that the KV of `count` more tokens is in place.
  void Advance(int count) {
    num_computed += count;
    if (is_publishable) kv->Publish(std::span(tokens).first(num_computed));
  }
};

}  // namespace kvrelay
