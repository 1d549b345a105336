#pragma once

#include <optional>
#include <span>
#include <vector>

#include "common/kv/page_table.h"
#include "common/runtime/speculation/draft_request.h"
#include "common/runtime/speculation/draft_tree.h"

namespace kvrelay {

// The drafts that one drafter has made for one sequence.
struct Proposal {
  DraftTree tree;
  size_t num_known = 0;  // The sequence had this many tokens when the tree was made.

  // Scores the tree against the tokens that have come since, and empties it for new drafts.
  void Renew(std::span<const Token> tokens, Acceptance& acceptance) {
    tree.Judge(tokens.subspan(num_known), acceptance);
    tree.Clear();
    num_known = tokens.size();
  }
};

// What speculation remembers about a running sequence.
struct DraftState {
  Proposal looked_up;
  std::optional<Acceptance> look_up_acceptance;

  Proposal modelled;
  // The draft model's own KV, and the tokens that it was computed from. The first `num_certain` of
  // those are known to be the sequence's; the others were guesses.
  std::optional<PageTable> table;
  std::vector<Token> tokens;
  size_t num_certain = 0;
  bool has_long_factors = false;  // Only a draft model with LongRoPE sets this.

  // A copy of the sequence's tokens, which verification extends for the sampler's penalties.
  std::vector<Token> verified;
};

// A request together with the state that its id names.
struct DraftTarget {
  const DraftRequest* request;
  DraftState* state;
};

}  // namespace kvrelay
