// What an engine tells the caller of a request. All of it is token ids and numbers, never text.
#pragma once

#include <absl/functional/any_invocable.h>
#include <absl/status/status.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/base/clock.h"
#include "common/engine/request.h"
#include "common/kv/pinned_pages.h"
#include "common/runtime/residuals.h"

namespace kvrelay {

// An engine's name for a request that it has accepted. Handles count up from 1 in order of arrival.
using RequestHandle = uint64_t;

struct OutputToken {
  int choice = 0;
  Token token = 0;
  std::optional<Logprobs> logprobs;
  // What the request's StopRules say about this token.
  FinishReason finish_reason = FinishReason::kNone;
  // Whether the token counts towards Usage::num_accepted_draft_tokens, unless the caller stops the
  // choice at it.
  bool is_accepted_draft = false;
};

struct Usage {
  int num_prompt_tokens = 0;
  int num_cached_tokens = 0;
  int num_remote_tokens = 0;
  int num_completion_tokens = 0;
  int num_shared_pages = 0;
  int64_t kv_bytes_received = 0;
  int64_t kv_bytes_uploaded = 0;
  std::string fallback;               // Why the hand-off failed, if it did.
  int num_accepted_draft_tokens = 0;  // These are among the completion tokens.
};

struct Timing {
  Duration queue{};
  Duration prefill{};
  Duration transfer{};
  Duration first_token{};
  Duration total{};
  double decode_tokens_per_s = 0;
};

// What a request with Keep::kSnapshot leaves behind.
struct KeptSequence {
  Snapshot snapshot;
  SlotRange dropped;  // The tokens that the request's window took out.
  // The snapshot's KV, pinned for reading. No request can have these pages until this is reset.
  std::optional<PinnedPages> pages;
};

struct RequestUpdate {
  RequestHandle handle = 0;
  // The tokens that were sampled since the last update.
  std::vector<OutputToken> tokens;
  // The input's logprobs, from its second token on. Only the first update has them.
  std::vector<Logprobs> prompt_logprobs;
  // The figures so far. Before the last update, they may count tokens that StopAt() takes back.
  Usage usage;
  Timing timing;
  // Set in the last update, and in no other.
  std::optional<absl::Status> outcome;
  // Set with Keep::kSnapshot, if the outcome is OK.
  std::shared_ptr<KeptSequence> kept;
  // Set once for an ExportTask or a ReserveTask, when it is admitted.
  std::shared_ptr<PinnedPages> pages;
  // With an export's `pages`: nothing is computed until the caller has written the offered tokens
  // that are not cached, and has called Engine::ResumeExport().
  bool needs_history = false;
  // For an export that stops before the last layer: the tokens computed since the last update.
  Residuals residuals;
};

// Runs on the engine thread, so it should only copy the update to another thread.
using UpdateSink = absl::AnyInvocable<void(const RequestUpdate&)>;

}  // namespace kvrelay
