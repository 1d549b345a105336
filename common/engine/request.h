// What a generation is asked for, and what it reports. inference.proto describes each field.
#pragma once

#include <absl/status/status.h>

#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <utility>
#include <vector>

#include "common/base/clock.h"
#include "common/base/token.h"
#include "common/engine/urgency.h"
#include "common/kv/kv_edit.h"
#include "common/kv/pinned_pages.h"
#include "common/kv/snapshot.h"
#include "common/text/stop_matcher.h"
#include "kernels/sampler.h"

namespace kvrelay {

struct StopParams {
  int max_tokens = std::numeric_limits<int>::max();
  int min_tokens = 0;
  StopStrings strings;
  std::vector<Token> tokens;
  std::vector<std::vector<Token>> sequences;
  bool ignore_eos = false;
};

// What a caller has received of a choice, from a worker that is gone.
struct ResumedChoice {
  std::vector<Token> tokens;
  bool has_finished = false;
};

struct GenerationRequest {
  std::string id;
  std::string traceparent;  // empty, or valid
  TimePoint arrival = Clock::now();
  Tenant tenant = kNoTenant;
  Urgency urgency;
  std::vector<Token> prompt;
  std::vector<ResumedChoice> resumed;  // none, or one for each choice
  SamplingParams sampling;
  StopParams stop;
  int num_choices = 1;
  std::optional<int> num_logprobs;
  // Reports those of the prompt's tokens too. All of it is then computed here, cached or not.
  bool scores_prompt = false;
  bool skip_special_tokens = true;
  std::shared_ptr<const Embeddings> embeddings;
  std::optional<Window> window;

  // The prompt's first `num_history_tokens` are those of `history`, whose KV they use.
  std::shared_ptr<const Snapshot> history;
  int num_history_tokens = 0;
  // Whether the other tokens follow those directly, even if the history ends in a gap.
  bool closes_gap = false;
  // The prompt's last tokens that the penalties count as output.
  int num_earlier_output_tokens = 0;
  // Whether to sample at all, or only to compute the prompt.
  bool samples = true;
  // Whether the last update carries the KV of the prompt and the output. Needs a single choice.
  bool keeps_kv = false;
  std::optional<KvEdit> edit;  // applied to the KV before it is kept
  // Ends the choices after their next token, without a finish reason and without an error.
  std::stop_token finish_early;

  // That of the prompt.
  Provenance provenance() const {
    Provenance result = history ? history->provenance : Provenance();
    if (history && (closes_gap || num_history_tokens < history->size())) {
      result.Truncate(num_history_tokens);
    }
    if (embeddings) result.num_derived = std::min(result.num_derived, embeddings->indices.front());
    return result;
  }
};

enum class FinishReason { kNone, kStop, kLength };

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
  int64_t kv_bytes_uploaded = 0;
  std::string fallback;
  int num_accepted_draft_tokens = 0;  // of the completion tokens
};

struct Timing {
  Duration queue{};
  Duration prefill{};
  Duration transfer{};
  Duration first_token{};
  Duration total{};
  double decode_tokens_per_s = 0;
};

// What a request with `keeps_kv` leaves behind.
struct KeptSequence {
  Snapshot snapshot;
  SlotRange dropped;  // the tokens that its window took out
  // The same KV, held for reading. Until this goes, no request can have those pages.
  std::optional<PinnedPages> pages;
};

struct GenerationUpdate {
  std::vector<ChoiceStep> steps;  // since the last update
  Usage usage;                    // so far
  Timing timing;
  std::optional<absl::Status> outcome;  // set in the last update, and in no other
  std::shared_ptr<KeptSequence> kept;   // with an outcome that is OK
  // From the prompt's second token on. Only the first update has them.
  std::vector<Logprobs> prompt_logprobs;
  std::string resumed_text;  // with `kept`: what the resumed tokens wrote
};

}  // namespace kvrelay
