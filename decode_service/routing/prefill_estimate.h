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

// A hash for each whole block of a prompt, which covers the blocks before it too.
class PrefixHashes {
 public:
  static constexpr int kBlockTokens = 32;

  PrefixHashes(std::span<const Token> tokens, Tenant tenant);

  std::span<const uint64_t> blocks() const { return blocks_; }
  // The same on every decode worker. Where nothing else decides, the highest gets the prompt.
  uint64_t AffinityTo(std::string_view worker) const;

 private:
  uint64_t start_;
  std::vector<uint64_t> blocks_;
};

// What a decode worker believes about one prefill worker. A wrong belief costs only time.
// Not thread-safe.
class PrefillEstimate {
 public:
  // The leading tokens that it probably has in its prefix cache.
  int CountHeld(const PrefixHashes& prompt) const;
  // The tokens that it would compute before and for a prompt of `num_tokens`.
  double Work(const PrefixHashes& prompt, int num_tokens, TimePoint now) const;
  // Until `num_wanted` tokens of that prompt would be here, if its speed is known.
  std::optional<double> Seconds(const PrefixHashes& prompt, int num_tokens, int num_wanted,
                                TimePoint now) const;

  // A hand-off begins. Returns what to give NoteEnd().
  int NoteStart(const PrefixHashes& prompt, int num_tokens);
  void NoteEnd(int num_lacking) { num_in_flight_ -= num_lacking; }
  // What it said at the end of a hand-off, and the time for each token that its computing did not
  // hide.
  void NoteLoad(int64_t num_queued, double seconds_per_token, double transfer_seconds_per_token,
                TimePoint now);
  void ForgetPrefixes() { held_.clear(); }

 private:
  std::vector<uint64_t> held_;  // by a hash's low bits; a later block takes an earlier one's place
  int64_t num_in_flight_ = 0;
  int64_t num_of_others_ = 0;  // tokens that other decode workers had queued there
  double seconds_per_token_ = 0;
  double transfer_seconds_per_token_ = 0;
  std::optional<TimePoint> reported_at_;
};

}  // namespace kvrelay
