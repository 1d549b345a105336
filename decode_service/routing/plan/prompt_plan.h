// Decides which workers compute a prompt. It is plain arithmetic on what they report, and a wrong
// decision costs only time.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "common/model/layer_range.h"

namespace kvrelay {

// A plan replaces a simpler one only if it saves this much time, as all its figures are rough.
inline constexpr double kMinGainSeconds = 0.02;
inline constexpr double kMinGainShare = 0.15;

struct PromptToPlan {
  int first_position = 0;  // This worker has the KV of the tokens before this one.
  int num_tokens = 0;
  int num_layers = 0;
  bool may_upload = false;      // Whether other workers may be sent the KV that this one has.
  bool offers_history = false;  // Whether they are offered it even if computing it is quicker.
  // A pull may use this many streams, if each gets `min_stream_tokens`.
  int max_streams = 1;
  int min_stream_tokens = 1;
};

// What a worker could do for the prompt.
struct WorkerOffer {
  enum Role { kPrefill, kIdlePeer, kBusyPeer };  // A busy peer only gives what it has cached.

  double queue_seconds = 0;  // Until it could start.
  double seconds_per_token = 0;
  Role role = kPrefill;
  int num_cached_tokens = 0;
  double wire_seconds_per_token = 0;  // To send one token's KV, in either direction.
  // Only KV that has this worker's own bits is shared or pulled, so that no plan changes an answer.
  bool has_equal_bits = true;
};

struct PromptPlan {
  // A `worker` is an index into the offers.
  struct Pull {
    int worker = 0;
    int end = 0;
    int num_streams = 1;
  };
  struct Stage {
    int worker = 0;
    LayerRange layers;
    bool offers_history = false;
  };

  // A cached prefix that is fetched first.
  std::optional<Pull> pull;
  // The workers that compute the rest, in the order of their layers. This worker computes the
  // layers that remain after them, which are all if there is no stage.
  std::vector<Stage> stages;
  int step_tokens = 0;  // See PrefillStage.
  double seconds = 0;   // Until the prompt's KV is complete.
};

// Returns about the quickest plan. Among offers that are nearly as good, the first is taken. `here`
// needs only its queue and its speed.
PromptPlan PlanPrompt(const PromptToPlan& prompt, const WorkerOffer& here,
                      std::span<const WorkerOffer> offers);

}  // namespace kvrelay
