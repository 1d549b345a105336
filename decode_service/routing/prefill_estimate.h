#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "common/base/clock.h"
#include "common/base/tenant.h"
#include "common/base/token.h"

namespace kvrelay {

// A chain of hashes, one for each whole block of a prompt. Each covers the blocks before it too.
class PrefixHashes {
 public:
  static constexpr int kBlockTokens = 32;

  PrefixHashes(std::span<const Token> tokens, Tenant tenant);

  std::span<const uint64_t> blocks() const { return blocks_; }
  // A rendezvous hash of the prompt's first block. Among equally good workers, the one with the
  // highest affinity gets the prompt, so that every decode worker sends a prefix to the same place.
  uint64_t AffinityTo(std::string_view worker) const;

 private:
  uint64_t first_block_;  // This one may be of a partial block.
  std::vector<uint64_t> blocks_;
};

// A decode worker's estimate of one prefill worker's cache and load. A wrong estimate costs only
// time. Not thread-safe.
class PrefillEstimate {
 public:
  // Returns how many leading tokens of the prompt the worker probably has in its prefix cache.
  int CountCached(const PrefixHashes& prompt) const;
  // Returns how many tokens the worker would compute, its queue included, to finish the prompt.
  double TokensToCompute(const PrefixHashes& prompt, int num_tokens, TimePoint now) const;
  // Returns the time until the KV of `num_wanted` of the prompt's tokens would be here, or nullopt
  // if the worker's speed is not known.
  std::optional<double> SecondsToFetch(const PrefixHashes& prompt, int num_tokens, int num_wanted,
                                       TimePoint now) const;

  // Records the start of a hand-off. Pass the result to NoteEnd() when it is over.
  int NoteStart(const PrefixHashes& prompt, int num_tokens);
  void NoteEnd(int num_uncached) { num_in_flight_ -= num_uncached; }
  // Records the queue and the speed that the worker reported at the end of a hand-off.
  // `transfer_seconds_per_token` is the part of the transfer that did not overlap with computing.
  void NoteLoad(int64_t num_queued, double seconds_per_token, double transfer_seconds_per_token,
                TimePoint now);
  void ForgetPrefixes() { cached_.clear(); }

 private:
  std::vector<uint64_t> cached_;  // A direct-mapped table of the block hashes sent to the worker.
  int64_t num_in_flight_ = 0;     // Uncached tokens in this decode worker's open hand-offs.
  int64_t num_of_others_ = 0;     // Tokens that other decode workers had queued at the last report.
  double seconds_per_token_ = 0;
  double transfer_seconds_per_token_ = 0;
  std::optional<TimePoint> reported_at_;
};

}  // namespace kvrelay
