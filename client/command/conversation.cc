#include "client/command/conversation.h"

#include <utility>

#include "client/command/answer.h"
#include "client/command/prompt.h"
#include "client/command/session_lookup.h"
#include "common/base/status.h"
#include "common/base/utf8.h"

namespace kvrelay::command {
namespace {

bool IsUnchanged(const v1::Session& before, const v1::Session& now) {
  return now.tokens() == before.tokens() && now.revision() == before.revision();
}

// Leaves only the settings of a chat whose messages a session now has.
void ForgetSentMessages(v1::Chat& chat) {
  chat.clear_messages();
  chat.clear_add_generation_prompt();
}

}  // namespace

absl::StatusOr<Conversation> Conversation::Open(const Client& client, const Options& options,
                                                const std::string& session_id) {
  Conversation conversation(client, options);
  conversation.request_.set_session_id(session_id);
  v1::Chat& chat = *conversation.request_.mutable_chat() = NewChat(options);
  if (!session_id.empty())
    KVRELAY_RETURN_IF_ERROR(DropRepeatedSystemMessage(client, session_id, chat));
  return conversation;
}

absl::Status Conversation::Say(const std::string& line) {
  KVRELAY_ASSIGN_OR_RETURN(const std::string text, DecodeText(line));
  KVRELAY_RETURN_IF_ERROR(CheckUtf8(text));
  v1::Chat chat = request_.chat();
  AddMessage(chat, calls_.empty() ? "user" : "tool", text);
  if (!calls_.empty()) chat.mutable_messages()->rbegin()->set_tool_call_id(calls_.front().id());
  if (calls_.size() <= 1) return Ask(std::move(chat));
  *request_.mutable_chat() = std::move(chat);
  calls_.pop_front();
  return absl::OkStatus();
}

absl::StatusOr<v1::Session> Conversation::DescribeSession() const {
  if (!has_session()) return v1::Session();
  v1::GetSessionRequest request;
  request.set_session_id(request_.session_id());
  KVRELAY_ASSIGN_OR_RETURN(const v1::GetSessionResponse response, client_.GetSession(request));
  return response.session();
}

absl::Status Conversation::Ask(v1::Chat chat) {
  v1::GenerateRequest request = request_;
  last_asked_ = *request.mutable_chat() = chat;
  stored_answer_.reset();
  KVRELAY_ASSIGN_OR_RETURN(const v1::Session before, DescribeSession());
  const absl::StatusOr<v1::GenerateResponse> response = Answer(client_, request, options_);
  if (absl::IsCancelled(response.status())) KVRELAY_RETURN_IF_ERROR(CheckTurnWasDropped(before));
  return response.ok() ? Keep(std::move(chat), *response) : response.status();
}

absl::Status Conversation::Keep(v1::Chat chat, const v1::GenerateResponse& response) {
  if (response.choices().empty()) return absl::InternalError("the worker sent no answer");
  const v1::Choice& choice = response.choices(0);
  AddMessage(chat, "assistant", choice.text());
  v1::ChatMessage& answer = *chat.mutable_messages()->rbegin();
  if (!choice.reasoning().empty()) answer.set_reasoning(choice.reasoning());
  calls_.clear();
  for (const v1::ToolCallPiece& piece : choice.tool_calls()) {
    *answer.add_tool_calls() = calls_.emplace_back(piece.call());
  }
  *request_.mutable_chat() = std::move(chat);
  if (!has_session()) return absl::OkStatus();
  ForgetSentMessages(*request_.mutable_chat());
  // Without the session's description, which is then empty, only /retry is refused.
  stored_answer_ = {response, DescribeSession().value_or(v1::Session())};
  return absl::OkStatus();
}

absl::Status Conversation::CheckTurnWasDropped(const v1::Session& before) {
  KVRELAY_ASSIGN_OR_RETURN(const v1::Session now, DescribeSession());
  if (IsUnchanged(before, now)) return absl::OkStatus();
  ForgetSentMessages(*request_.mutable_chat());
  calls_.clear();
  last_asked_.reset();
  return absl::AbortedError(
      "the session has changed, probably because the answer was complete before it could be "
      "stopped; `kvrelay session info --contents` shows it");
}

absl::Status Conversation::Retry() {
  if (!last_asked_)
    return absl::FailedPreconditionError("nothing has been asked that can be asked again");
  return stored_answer_ ? ReplaceAnswerInSession() : Ask(*last_asked_);
}

absl::Status Conversation::ReplaceAnswerInSession() {
  if (request_.has_window()) {
    return absl::FailedPreconditionError(
        "with --window a finished answer cannot be taken back, as it has pushed earlier tokens "
        "out");
  }
  const StoredAnswer old = *stored_answer_;
  KVRELAY_ASSIGN_OR_RETURN(const v1::Session now, DescribeSession());
  if (!IsUnchanged(old.session, now)) {
    return absl::FailedPreconditionError("the session has changed since that answer");
  }
  // The session keeps the question, and is then asked to answer its last message.
  const v1::Choice& old_choice = old.response.choices(0);
  v1::EditSessionRequest edit;
  edit.set_session_id(request_.session_id());
  edit.set_pop(old_choice.token_ids_size());
  KVRELAY_ASSIGN_OR_RETURN(const v1::EditSessionResponse popped, client_.EditSession(edit));
  calls_.clear();
  request_.mutable_chat()->clear_messages();
  last_asked_->clear_messages();
  last_asked_->set_add_generation_prompt(true);
  absl::Status asked = Ask(*last_asked_);
  if (asked.ok() || !last_asked_) return asked;

  // A turn that resumes the old answer at its end puts exactly those tokens back.
  v1::GenerateRequest restore = request_;
  *restore.mutable_chat() = *last_asked_;
  restore.mutable_sampling()->set_seed(old.response.seed());
  restore.set_session_revision(popped.session().revision());
  v1::ResumedChoice& resumed = *restore.add_resume();
  *resumed.mutable_token_ids() = old_choice.token_ids();
  resumed.set_finished(true);
  if (const absl::Status restored = client_.Generate(restore).status(); !restored.ok()) {
    return Error(absl::StatusCode::kDataLoss, asked.message(),
                 "; the earlier answer could not be put back (", restored.message(),
                 "), so /retry before you go on");
  }
  KVRELAY_RETURN_IF_ERROR(Keep(*last_asked_, old.response));
  return asked;
}

absl::Status Conversation::Fork(const std::string& name) const {
  KVRELAY_RETURN_IF_ERROR(CheckSessionName(name));
  if (has_session()) {
    v1::ForkSessionRequest fork;
    fork.set_session_id(request_.session_id());
    fork.set_name(name);
    return client_.ForkSession(fork).status();
  }
  v1::CreateSessionRequest create;
  create.set_name(name);
  KVRELAY_ASSIGN_OR_RETURN(const auto created, client_.CreateSession(create));
  if (request_.chat().messages().empty()) return absl::OkStatus();
  v1::AppendToSessionRequest append;
  append.set_session_id(created.session().id());
  *append.mutable_chat() = request_.chat();
  absl::Status status = client_.AppendToSession(append).status();
  if (!status.ok()) DeleteSession(client_, append.session_id()).IgnoreError();
  return status;
}

absl::Status Conversation::Clear() {
  if (has_session()) {
    v1::EditSessionRequest edit;
    edit.set_session_id(request_.session_id());
    edit.mutable_clear();
    KVRELAY_RETURN_IF_ERROR(client_.EditSession(edit).status());
  }
  *request_.mutable_chat() = NewChat(options_);
  calls_.clear();
  last_asked_.reset();
  stored_answer_.reset();
  return absl::OkStatus();
}

}  // namespace kvrelay::command
