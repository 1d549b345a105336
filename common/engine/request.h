// What a generation is asked for, and what it reports. inference.proto describes each field.
#pragma once

#include <absl/status/status.h>

#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "common/base/clock.h"
#include "common/base/token.h"

namespace kvrelay {

struct SamplingParams {
  float temperature = 1;
  float top_p = 1;
  int top_k = 0;
  float min_p = 0;
  float repetition_penalty = 1;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  std::vector<std::pair<Token, float>> logit_bias;
  uint64_t seed = 0;
};

struct StopParams {
  int max_tokens = std::numeric_limits<int>::max();
  int min_tokens = 0;
  std::vector<std::string> strings;
  std::vector<Token> tokens;
  std::vector<std::vector<Token>> sequences;
  bool ignore_eos = false;
};

struct GenerationRequest {
  std::string id;
  TimePoint arrival = Clock::now();
  std::vector<Token> prompt;
  SamplingParams sampling;
  StopParams stop;
  int num_choices = 1;
  std::optional<int> num_logprobs;
  bool skip_special_tokens = true;
};

enum class FinishReason { kNone, kStop, kLength };

struct TokenLogprob {
  Token token;
  float logprob;
};

struct Logprobs {
  TokenLogprob sampled;
  std::vector<TokenLogprob> top;
};

// What one more token added to a choice.
struct ChoiceStep {
  int choice = 0;
  Token token = 0;
  std::string text;
  std::optional<Logprobs> logprobs;
  FinishReason finish_reason = FinishReason::kNone;
};

struct Usage {
  int num_prompt_tokens = 0;
  int num_cached_tokens = 0;
  int num_remote_tokens = 0;
  int num_completion_tokens = 0;
  int num_shared_pages = 0;
  int64_t kv_bytes_received = 0;
  std::string fallback;
};

struct Timing {
  Duration queue{};
  Duration prefill{};
  Duration transfer{};
  Duration first_token{};
  Duration total{};
  double decode_tokens_per_s = 0;
};

struct GenerationUpdate {
  std::vector<ChoiceStep> steps;  // since the last update
  Usage usage;                    // so far
  Timing timing;
  std::optional<absl::Status> outcome;  // set in the last update, and in no other
};

}  // namespace kvrelay
