#include "client/command/conversation.h"

#include <utility>

#include "client/command/answer.h"
#include "client/command/prompt.h"
#include "client/command/session_lookup.h"
#include "common/base/status.h"
#include "common/base/utf8.h"

namespace kvrelay::command {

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

absl::Status Conversation::Ask(v1::Chat chat) {
  v1::GenerateRequest request = request_;
  last_asked_ = *request.mutable_chat() = chat;
  num_answer_tokens_ = 0;
  KVRELAY_ASSIGN_OR_RETURN(const v1::GenerateResponse response, Answer(client_, request, options_));
  if (response.choices().empty()) return absl::InternalError("the worker sent no answer");
  const v1::Choice& choice = response.choices(0);
  AddMessage(chat, "assistant", choice.text());
  v1::ChatMessage& answer = *chat.mutable_messages()->rbegin();
  if (!choice.reasoning().empty()) answer.set_reasoning(choice.reasoning());
  calls_.clear();
  for (const v1::ToolCallPiece& piece : choice.tool_calls()) {
    *answer.add_tool_calls() = calls_.emplace_back(piece.call());
  }
  if (has_session()) {
    chat.clear_messages();
    chat.clear_add_generation_prompt();
    num_answer_tokens_ = choice.token_ids_size();
  }
  *request_.mutable_chat() = std::move(chat);
  return absl::OkStatus();
}

absl::Status Conversation::Retry() {
  if (!last_asked_) return absl::FailedPreconditionError("nothing has been asked yet");
  if (num_answer_tokens_ > 0 && request_.has_window()) {
    return absl::FailedPreconditionError(
        "with --window a finished answer cannot be taken back, as it has pushed earlier tokens "
        "out");
  }
  if (num_answer_tokens_ > 0) {
    // The session keeps the question, and is then asked to answer its last message.
    v1::EditSessionRequest edit;
    edit.set_session_id(request_.session_id());
    edit.set_pop(num_answer_tokens_);
    KVRELAY_RETURN_IF_ERROR(client_.EditSession(edit).status());
    calls_.clear();
    request_.mutable_chat()->clear_messages();
    last_asked_->clear_messages();
    last_asked_->set_add_generation_prompt(true);
  }
  return Ask(*last_asked_);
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
  return absl::OkStatus();
}

}  // namespace kvrelay::command
