// What the engine knows of structured output: which tokens may come next. common/grammar
// implements it, and the engine's tests have trivial implementations of their own.
#pragma once

#include <absl/status/status.h>

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "common/base/token.h"

namespace kvrelay {

// The place that one choice's output has reached in a grammar. All that it answers depends only on
// the tokens that it has accepted. Not thread-safe.
class GrammarMatcher {
 public:
  virtual ~GrammarMatcher() = default;

  // Moves past `token`. Returns false, and changes nothing, if the token may not come next.
  virtual bool Accept(Token token) = 0;
  // Takes back the last `num_tokens` that were accepted.
  virtual void Rollback(int num_tokens) = 0;

  // Sets bit t % 32 of mask[t / 32] if token t may come next, and clears it if not. `mask` covers
  // the model's vocabulary. An end token may come only where the grammar is complete, and nothing
  // may follow it.
  virtual void FillMask(std::span<uint32_t> mask) = 0;

  // Appends up to `max_tokens` tokens that spell text which must come next. They are only a guess,
  // because the model may spell that text with other tokens.
  virtual void GuessForced(int max_tokens, std::vector<Token>& tokens) = 0;

  // Fails once following the grammar has become too slow to go on. This alone depends on time.
  virtual absl::Status CheckCost() const { return absl::OkStatus(); }
};

// A Constraint that has been compiled for one model's vocabulary. Immutable and thread-safe.
class Grammar {
 public:
  virtual ~Grammar() = default;

  // A matcher at the start of the output. The grammar must outlive it.
  virtual std::unique_ptr<GrammarMatcher> NewMatcher() const = 0;
};

}  // namespace kvrelay
