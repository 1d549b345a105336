#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "common/base/tenant.h"
#include "common/base/token.h"
#include "kernels/sampler.h"

namespace kvrelay {

class GrammarCursor;

// Names the state that the drafters keep about one sequence from step to step. The caller chooses
// it. While an id is in use, its sequence's tokens may only grow.
using DraftId = uint64_t;
inline constexpr DraftId kNoDraftId = 0;

// Asks for guesses at how a sequence goes on, just before its next token is sampled.
struct DraftRequest {
  DraftId id = kNoDraftId;
  SampleRequest sample;       // How the next token will be sampled.
  int max_tokens_after = 0;   // How many more tokens may follow that one.
  int max_nodes = 0;          // How many drafts the pass can take.
  Tenant tenant = kNoTenant;  // The draft model's prefix cache keeps tenants apart too.
  // The number of tokens that the model sees, if the sequence has a window.
  std::optional<int64_t> window_capacity;
  // The sequence's place in its grammar, or null. The drafters leave it where it is.
  GrammarCursor* grammar = nullptr;

  // The whole sequence so far.
  std::span<const Token> tokens() const { return sample.point.tokens; }
};

}  // namespace kvrelay
