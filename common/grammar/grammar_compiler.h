#pragma once

#include <absl/functional/any_invocable.h>
#include <absl/status/statusor.h>

#include <memory>
#include <stop_token>
#include <vector>

#include "common/base/constraint.h"
#include "common/base/grammar.h"
#include "common/base/tenant.h"
#include "common/grammar/limits.h"
#include "common/text/tokenizer.h"

namespace kvrelay {

// Compiles constraints in the background, within limits of size and time, and caches the results
// for each tenant. It costs nothing until it is first used. Thread-safe.
class GrammarCompiler {
 public:
  using Result = absl::StatusOr<std::shared_ptr<const Grammar>>;
  using Done = absl::AnyInvocable<void(Result)>;

  struct Stats {
    int64_t num_compiled = 0;
    int64_t num_failed = 0;  // Compilations, not counting constraints that were refused at once.
    int64_t num_cache_hits = 0;
    int64_t num_waiting = 0;  // Requests that wait now.
    int64_t cache_bytes = 0;
  };

  // `tokenizer` must outlive the compiler and its grammars. `vocab_size` is the model's.
  GrammarCompiler(const Tokenizer& tokenizer, int vocab_size, std::vector<Token> end_tokens,
                  const GrammarLimits& limits = {});
  // Fails the constraints that are still waiting.
  ~GrammarCompiler();

  // Does not block. Calls `done` exactly once: at once if the grammar is cached or is refused
  // quickly, from `cancel` if that fires first, and otherwise on a thread of the compiler's. A
  // constraint is not compiled if all who wait for it have cancelled by its turn.
  void Compile(const Constraint& constraint, Tenant tenant, Done done,
               const std::stop_token& cancel = {});

  Stats stats() const;

 private:
  class Impl;
  const std::unique_ptr<Impl> impl_;
};

}  // namespace kvrelay
