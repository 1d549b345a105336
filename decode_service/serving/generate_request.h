// What a caller asks to have generated, and what it hears back, whichever protocol carries them.
// inference.proto describes each field.
#pragma once

#include <absl/functional/any_invocable.h>
#include <absl/status/status.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "common/base/clock.h"
#include "common/base/constraint.h"
#include "common/base/token.h"
#include "common/chat/reply_parser.h"
#include "common/engine/update.h"
#include "common/text/stop_matcher.h"
#include "decode_service/serving/prompt.h"

namespace kvrelay {

// Keeps only the likeliest token, which is what a top_p of 0 means to transformers and OpenAI.
inline constexpr float kLeastTopP = 1e-9f;

// How to generate, as the caller gave it. MakeGeneration() fills in what is absent.
struct GenerateParams {
  std::string request_id;
  TimePoint arrival = Clock::now();
  int priority = 0;

  std::optional<float> temperature;
  std::optional<float> top_p;
  std::optional<int> top_k;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  std::vector<std::pair<Token, float>> logit_bias;
  std::optional<uint64_t> seed;

  std::optional<int> min_tokens;
  std::optional<int> max_tokens;
  std::optional<StopStrings> stop_strings;  // Even an empty list replaces the model's.
  std::vector<Token> stop_tokens;
  std::vector<std::vector<Token>> stop_sequences;
  bool ignore_eos = false;

  // The form that each choice's content must have.
  std::optional<Constraint> constraint;

  int num_choices = 1;
  std::optional<int> num_logprobs;
  bool skip_special_tokens = true;
  std::optional<Window> window;
  std::vector<ResumedChoice> resumed;
  bool reports_resumed = false;  // Whether GenerationUpdate::resumed_steps is wanted.
};

// The session that a request continues.
struct TurnOptions {
  std::string session_id;  // Empty for a request without a session.
  // Whether the prompt is the whole sequence, and not an addition to the session.
  bool resend = false;
  // The request fails unless the session has this revision.
  std::optional<int64_t> revision;
};

struct GenerateRequest {
  Prompt prompt;
  GenerateParams params;
  TurnOptions turn;

  bool is_turn() const { return !turn.session_id.empty(); }
};

// What one more token added to a choice.
struct ChoiceStep {
  int choice = 0;
  Token token = kNoToken;  // kNoToken in a step that only ends the choice.
  std::string text;
  std::optional<Logprobs> logprobs;
  FinishReason finish_reason = FinishReason::kNone;
  // In the answer to a chat, `text` is the content alone, and these are the rest.
  std::string reasoning;
  std::vector<ToolCallDelta> tool_calls;
  // With kStop, the stop string that ended the choice, if one did.
  std::string stop_string;
};

struct GenerationUpdate {
  std::vector<ChoiceStep> steps;  // Those since the last update.
  // The prompt's logprobs, from its second token on. Only the first update has them.
  std::vector<Logprobs> prompt_logprobs;
  // The steps of the resumed tokens, choice by choice and without logprobs. Only the first update
  // has them.
  std::vector<ChoiceStep> resumed_steps;
  Usage usage;  // So far.
  Timing timing;
  std::string request_id;
  uint64_t seed = 0;
  int64_t session_revision = 0;  // In a turn, the session's revision before it.
  // Set in the last update, and in no other.
  std::optional<absl::Status> outcome;
  // Set with Keep::kSnapshot, if the outcome is OK.
  std::shared_ptr<KeptSequence> kept;
};

// Gets the updates of one request, in order and one at a time. It usually runs on the output
// thread, which all requests share, so it must not block.
using GenerationSink = absl::AnyInvocable<void(GenerationUpdate)>;

}  // namespace kvrelay
