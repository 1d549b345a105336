#pragma once

#include <absl/status/statusor.h>

#include <stop_token>
#include <string>
#include <vector>

#include "common/base/caller.h"
#include "decode_service/serving/generation.h"
#include "decode_service/serving/prompt_encoder.h"
#include "decode_service/serving/session_chat.h"
#include "decode_service/sessions/sessions.h"

namespace kvrelay {

// One change to a session by a generation. Unless it is committed, the session stays as it was.
class Turn {
 public:
  // Claims the session that `request` names, and sets the input of `generation`.
  // Fails with ALREADY_EXISTS if the session has had a turn with the caller's idempotency key.
  static absl::StatusOr<Turn> Begin(Sessions& sessions, const PromptEncoder& encoder,
                                    const Caller& caller, const GenerateRequest& request,
                                    Generation& generation, const std::stop_token& cancel);

  // The session's revision before this turn.
  int64_t revision() const { return claim_.session().revision; }

  absl::StatusOr<SessionPtr> Commit(KeptSequence& kept, const TurnOutput& output,
                                    const std::stop_token& cancel);

 private:
  Turn(Sessions& sessions, const PromptEncoder& encoder, SessionTable::Claim claim,
       Transcript transcript)
      : sessions_(sessions),
        encoder_(encoder),
        claim_(std::move(claim)),
        chat_(encoder, std::move(transcript)) {}

  // Sets the whole prompt, and returns how many of its first tokens are the session's.
  absl::StatusOr<int> SetPrompt(const GenerateRequest& request, Request& engine_request);

  Sessions& sessions_;
  const PromptEncoder& encoder_;
  SessionTable::Claim claim_;
  std::string change_key_;
  SessionChat chat_;
  std::vector<Token> prompt_;
  bool skip_special_tokens_ = true;
};

// Sets the input of `engine_request` for a request that names no session. For one that does,
// Turn::Begin() sets it.
absl::Status SetInputWithoutSession(const PromptEncoder& encoder, const GenerateRequest& request,
                                    Request& engine_request);

}  // namespace kvrelay
