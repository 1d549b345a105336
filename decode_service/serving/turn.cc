#include "decode_service/serving/turn.h"

#include <algorithm>
#include <span>

#include "common/base/refusals.h"
#include "common/base/status.h"

namespace kvrelay {
namespace {

// How far the two agree, given that their first `num_shared` are the same. An embedding has no id
// to compare, so it agrees with nothing.
int CountCommonTokens(std::span<const Token> session, std::span<const Token> prompt,
                      int num_shared) {
  const auto are_same = [](Token a, Token b) { return a == b && a != kNoToken; };
  return std::ranges::mismatch(session.subspan(num_shared), prompt.subspan(num_shared), are_same)
             .in1 -
         session.begin();
}

}  // namespace

absl::StatusOr<Turn> Turn::Begin(Sessions& sessions, const PromptEncoder& encoder,
                                 const Caller& caller, const v1::GenerateRequest& proto,
                                 GenerationRequest& request, const std::stop_token& cancel) {
  KVRELAY_ASSIGN_OR_RETURN(Sessions::Claim claim,
                           sessions.table().Acquire({proto.session_id(), caller.tenant}, cancel));
  const bool starts_anew = proto.resend() || claim.session().snapshot->size() == 0;
  Transcript transcript = starts_anew ? Transcript() : claim.session().transcript;
  transcript.FindContents(claim.session().snapshot->tokens, encoder.tokenizer());
  Turn turn(sessions, encoder, std::move(claim), std::move(transcript));
  const Session& session = turn.claim_.session();
  if (session.HasChange(caller.idempotency_key)) {
    return absl::AlreadyExistsError(
        "this turn has taken effect, but its reply was lost; GetSession shows it");
  }
  if (!proto.resume().empty() && !proto.has_session_revision()) {
    return InvalidArgument(
        "a turn that resumes needs the session_revision that its stream reported");
  }
  if (proto.has_session_revision() && proto.session_revision() != session.revision) {
    return Error(absl::StatusCode::kAborted, "another call has changed the session from revision ",
                 proto.session_revision(), " to ", session.revision, ", so this turn was not made");
  }
  turn.change_key_ = caller.idempotency_key;
  KVRELAY_ASSIGN_OR_RETURN(int num_kept, turn.SetPrompt(proto, request));
  turn.prompt_ = request.prompt;
  turn.skip_special_tokens_ = request.skip_special_tokens;
  if (proto.resend()) {
    // The answer must be that of this prompt, which edited KV would not give.
    num_kept = std::min(num_kept, session.snapshot->provenance.num_unedited);
    request.closes_gap = true;
  }
  KVRELAY_RETURN_IF_ERROR(sessions.SetHistory(session, num_kept, request));
  return turn;
}

absl::StatusOr<int> Turn::SetPrompt(const v1::GenerateRequest& proto, GenerationRequest& request) {
  const std::vector<Token>& tokens = claim_.session().snapshot->tokens;
  if (!proto.resend()) request.prompt = tokens;
  int num_shared = std::ssize(request.prompt);
  if (proto.has_chat()) {
    v1::Chat chat = proto.chat();
    if (!chat.has_add_generation_prompt()) chat.set_add_generation_prompt(request.samples);
    KVRELAY_ASSIGN_OR_RETURN(num_shared, chat_.AddMessages(std::move(chat), request.samples,
                                                           AllowedLength(request), request.prompt));
    return CountCommonTokens(tokens, request.prompt, num_shared);
  }
  const bool may_lack_prompt = request.samples && !proto.resend();
  if (proto.prompt_case() != v1::GenerateRequest::PROMPT_NOT_SET || !may_lack_prompt) {
    KVRELAY_RETURN_IF_ERROR(encoder_.AppendPrompt(proto, request));
  }
  if (std::ssize(request.prompt) > num_shared) {
    chat_.AddPlain(request.prompt, num_shared);
  } else if (request.samples) {
    chat_.Continue(request.prompt);
  }
  return CountCommonTokens(tokens, request.prompt, num_shared);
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

}  // namespace kvrelay
