#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "common/engine/pool_keeper.h"
#include "common/engine/speculation/draft_tree.h"
#include "common/engine/speculation/step_costs.h"
#include "common/engine/track.h"
#include "kernels/sampler.h"

namespace kvrelay {

// What a drafter keeps of a running track.
struct DraftState {
  DraftTree proposal;
  size_t num_known = 0;  // the track's tokens when that was made

  std::optional<Acceptance> acceptance;  // for a drafter that judges each track apart

  // A draft model's own KV, and the tokens behind it. Those past `num_certain` were guesses.
  std::optional<Sequence> kv;
  std::vector<Token> tokens;
  size_t num_certain = 0;

  std::span<const Token> TokensSinceProposal(const Track& track) const {
    return std::span(track.tokens).subspan(num_known);
  }
};

// A track whose next token is about to be drawn.
struct DraftRequest {
  Track* track;     // it has a DraftState
  Draw draw;        // how that token will be drawn
  int num_to_come;  // tokens that may follow it
  int max_nodes;    // that the pass can take
};

// A source of drafts. Not thread-safe: it belongs to the engine thread.
class Drafter {
 public:
  virtual ~Drafter() = default;

  // Replaces the proposal of each request's track, and learns from the one before. `costs` is null
  // if they are not to count.
  virtual void Propose(std::span<const DraftRequest> requests, const StepCosts* costs) = 0;

  // Null if it has no KV of its own.
  virtual PoolKeeper* pool() { return nullptr; }
};

}  // namespace kvrelay
