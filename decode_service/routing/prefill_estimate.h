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

// What a decode worker has learnt of another worker's cache, load and link from its hand-offs. A
// wrong estimate costs only time. Not thread-safe.
class PrefillEstimate {
 public:
  // Returns how many leading tokens of the prompt the worker probably has in its prefix cache.
  int CountCached(const PrefixHashes& prompt) const;
  // Returns how many tokens the worker has yet to compute for other decode workers.
  double TokensOfOthers(TimePoint now) const;
  // Returns the time that one token's KV takes on the link, if the link has lately been measured.
  std::optional<double> WireSecondsPerToken(TimePoint now) const;

  // Records that the worker is computing every layer of the prompt.
  void NoteCached(const PrefixHashes& prompt);
  void ForgetPrefixes() { cached_.clear(); }
  void NoteLoad(double num_tokens_of_others, double seconds_per_token, TimePoint now);
  // Records a hand-off that took `elapsed` after its wait in the queue, of which the worker spent
  // `compute` on computing.
  void NoteTransfer(int num_tokens, Duration elapsed, Duration compute, TimePoint now);

 private:
  std::vector<uint64_t> cached_;  // A direct-mapped table of the block hashes sent to the worker.
  double num_of_others_ = 0;
  double seconds_per_token_ = 0;
  TimePoint reported_at_;
  std::optional<double> wire_seconds_per_token_;
  TimePoint wire_measured_at_;
};

}  // namespace kvrelay
