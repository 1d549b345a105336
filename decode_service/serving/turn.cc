#include "decode_service/serving/turn.h"

#include <algorithm>
#include <span>

#include "common/base/refusals.h"
#include "common/base/status.h"

namespace kvrelay {
namespace {

// Returns the length of the common prefix, given that the first `num_shared` tokens are the same.
// An embedding has no id to compare, so it ends the prefix.
int CountCommonTokens(std::span<const Token> session, std::span<const Token> prompt,
                      int num_shared) {
  const auto are_same = [](Token a, Token b) { return a == b && a != kNoToken; };
  return std::ranges::mismatch(session.subspan(num_shared), prompt.subspan(num_shared), are_same)
             .in1 -
         session.begin();
}

absl::Status CheckMayTakeTurn(const Session& session, const Caller& caller,
                              const GenerateRequest& request) {
  if (session.HasChange(caller.idempotency_key)) {
    return absl::AlreadyExistsError(
        "this turn has taken effect, but its reply was lost; GetSession shows it");
  }
  const std::optional<int64_t> revision = request.turn.revision;
  if (!request.params.resumed.empty() && !revision) {
    return InvalidArgument(
        "a turn that resumes needs the session_revision that its stream reported");
  }
  if (revision && *revision != session.revision) {
    return Error(absl::StatusCode::kAborted, "another call has changed the session from revision ",
                 *revision, " to ", session.revision, ", so this turn was not made");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Turn> Turn::Begin(Sessions& sessions, const PromptEncoder& encoder,
                                 const Caller& caller, const GenerateRequest& request,
                                 Generation& generation, const std::stop_token& cancel) {
  KVRELAY_ASSIGN_OR_RETURN(
      SessionTable::Claim claim,
      sessions.table().Acquire({request.turn.session_id, caller.tenant}, cancel));
  KVRELAY_RETURN_IF_ERROR(CheckMayTakeTurn(claim.session(), caller, request));
  const bool starts_anew = request.turn.resend || claim.session().snapshot->size() == 0;
  Transcript transcript = starts_anew ? Transcript() : claim.session().transcript;
  transcript.FindContents(claim.session().snapshot->tokens, encoder.tokenizer());

  Turn turn(sessions, encoder, std::move(claim), std::move(transcript));
  const Session& session = turn.claim_.session();
  KVRELAY_ASSIGN_OR_RETURN(int num_kept, turn.SetPrompt(request, generation.request));
  turn.change_key_ = caller.idempotency_key;
  turn.prompt_ = generation.request.input.tokens;
  turn.skip_special_tokens_ = generation.skip_special_tokens;
  if (request.turn.resend) {
    // The answer must be that of this prompt, which edited KV would not give.
    num_kept = std::min(num_kept, session.snapshot->provenance.num_unedited);
    generation.request.input.closes_gap = true;
  }
  KVRELAY_RETURN_IF_ERROR(sessions.SetHistory(session, num_kept, generation.request));
  return turn;
}

absl::StatusOr<int> Turn::SetPrompt(const GenerateRequest& request, Request& engine_request) {
  const std::vector<Token>& old_tokens = claim_.session().snapshot->tokens;
  const bool generates = engine_request.generate() != nullptr;
  const PromptLength length = AllowedLength(engine_request);
  std::vector<Token>& tokens = engine_request.input.tokens;
  if (!request.turn.resend) tokens = old_tokens;
  int num_shared = std::ssize(tokens);
  if (const auto* chat = std::get_if<Chat>(&request.prompt)) {
    KVRELAY_ASSIGN_OR_RETURN(num_shared, chat_.AddMessages(*chat, generates, length, tokens));
    return CountCommonTokens(old_tokens, tokens, num_shared);
  }
  const bool may_lack_prompt = generates && !request.turn.resend;
  if (!std::holds_alternative<std::monostate>(request.prompt) || !may_lack_prompt) {
    KVRELAY_RETURN_IF_ERROR(encoder_.Append(request.prompt, length, engine_request.input));
  }
  if (std::ssize(tokens) > num_shared) {
    chat_.AddPlain(tokens, num_shared);
  } else if (generates) {
    chat_.Continue(tokens);
  }
  return CountCommonTokens(old_tokens, tokens, num_shared);
}

absl::StatusOr<SessionPtr> Turn::Commit(KeptSequence& kept, const TurnOutput& output,
                                        const std::stop_token& cancel) {
  std::vector<Token> tokens = std::move(prompt_);
  tokens.insert(tokens.end(), output.tokens.begin(), output.tokens.end());
  Session next = claim_.session();
  next.NoteChange(change_key_);
  next.transcript = std::move(chat_).Finish(tokens, output, skip_special_tokens_);
  if (kept.dropped.size() > 0) {
    next.transcript.Keep(Removal(kept.dropped, std::ssize(tokens), Gaps::kKeep).kept, tokens,
                         encoder_.tokenizer());
  }
  KVRELAY_RETURN_IF_ERROR(sessions_.Adopt(next, kept));
  if (cancel.stop_requested()) return CallerCancelled();
  return claim_.Commit(std::move(next));
}

absl::Status SetInputWithoutSession(const PromptEncoder& encoder, const GenerateRequest& request,
                                    Request& engine_request) {
  if (request.turn.resend) return InvalidArgument("resend needs a session_id");
  if (request.turn.revision) return InvalidArgument("session_revision needs a session_id");
  return encoder.Append(request.prompt, AllowedLength(engine_request), engine_request.input);
}

}  // namespace kvrelay
