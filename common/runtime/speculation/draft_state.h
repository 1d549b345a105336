#pragma once

#include <optional>
#include <span>
#include <vector>

#include "common/engine/sequence.h"
#include "common/runtime/speculation/draft_tree.h"
#include "kernels/sampler.h"

namespace kvrelay {

// The drafts of one source for one track.
struct Proposal {
  DraftTree tree;
  size_t num_known = 0;  // the track's tokens when it was made

  std::span<const Token> TokensSince(const Sequence& track) const {
    return std::span(track.tokens).subspan(num_known);
  }

  // Learns from the tokens that have come since, and starts afresh.
  void Renew(const Sequence& track, Acceptance& acceptance) {
    tree.Judge(TokensSince(track), acceptance);
    tree.Clear();
    num_known = track.tokens.size();
  }
};

// What speculation keeps of a running track.
struct DraftState {
  Proposal looked_up;
  std::optional<Acceptance> look_up_acceptance;

  Proposal modelled;
  // The draft model's own KV, and the tokens behind it. Those past `num_certain` were guesses.
  std::optional<PageTable> kv;
  std::vector<Token> tokens;
  size_t num_certain = 0;
  bool has_long_factors = false;  // if the draft model has LongRoPE
};

// A track whose next token is about to be drawn.
struct DraftRequest {
  Sequence* track;     // it has a DraftState
  SampleRequest draw;  // how that token will be drawn
  int num_to_come;     // tokens that may follow it
  int max_nodes;       // that the pass can take
};

}  // namespace kvrelay
