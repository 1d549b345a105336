// A simulation of a fleet, step by step. It uses the workers' own rules for dividing a prompt, and
// assumes a prefix cache that never evicts, and a network that keeps up.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "bench/load/plan.h"
#include "bench/load/record.h"

namespace kvrelay::load {

// The time that a worker takes for prompt tokens.
struct PromptSpeed {
  double seconds_per_token = 0;
  double seconds_per_pair = 0;  // For attention, with each token that comes before.

  double SecondsFor(double first_position, double num_tokens) const {
    return num_tokens * (seconds_per_token + seconds_per_pair * (first_position + num_tokens / 2));
  }
};

// What was measured of one worker of each role.
struct WorkerSpeeds {
  PromptSpeed prefill;  // On a prefill worker.
  PromptSpeed decode;   // On a decode worker.
  // A step reads the weights while it computes, so it takes the hypotenuse of the two times.
  double weights_seconds = 0;
  double seconds_per_stream = 0;
  double seconds_per_context_token = 0;  // Of the streams. This is added to the hypotenuse.
  double request_seconds = 0;            // What a request takes apart from its steps.
  int num_layers = 1;
  int64_t num_pool_tokens = 0;  // On a decode worker.
  int64_t token_bytes = 0;      // The size of a token's KV.

  double StepSeconds(double prompt_seconds, int num_streams, double num_context_tokens) const;
};

// Without prefill workers, the decode workers are unsplit.
struct Arrangement {
  int num_prefill = 0;
  int num_decode = 1;

  int size() const { return num_prefill + num_decode; }
  bool operator==(const Arrangement&) const = default;
};

struct Simulation {
  // The shares of the requests that meet both limits, and that miss each.
  double attainment = 0;
  double late_first_tokens = 0;
  double slow_streams = 0;
  // The share of its time for which the average worker of each role has work.
  double prefill_busy = 0;
  double decode_busy = 0;
  double remote_tokens_per_request = 0;
  double seconds = 0;  // Until the last request has ended.
};

// Plays an open-loop plan, with its arrivals scaled to `rate`. Calls go to the decode workers in
// turn, but all turns of a conversation go to the same one.
Simulation Simulate(const Plan& plan, double rate, const WorkerSpeeds& speeds,
                    Arrangement arrangement, const Limits& limits);

// About how many tokens the request adds to its conversation's prompt.
int CountPromptTokens(const PlannedRequest& request);

}  // namespace kvrelay::load
