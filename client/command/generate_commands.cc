// `kvrelay generate` and `kvrelay chat`.
#include <unistd.h>

#include <deque>
#include <iostream>

#include "client/command/commands.h"
#include "client/command/inline_function.h"
#include "client/command/json_output.h"
#include "client/command/prompt.h"
#include "client/command/session_lookup.h"
#include "client/command/text_output.h"
#include "common/base/status.h"
#include "common/base/utf8.h"

namespace kvrelay::command {
namespace {

// The time to live of a chat's temporary session, in case the chat is killed before it can delete
// it.
constexpr double kTemporarySessionSeconds = 3600;

absl::StatusOr<v1::GenerateResponse> StreamText(const Client& client,
                                                const v1::GenerateRequest& request) {
  v1::GenerateResponse response;
  ChoicePrinter printer(/*labelled=*/request.n() > 1);
  absl::Status printed;
  const absl::Status streamed = client.GenerateStream(request, [&](const auto& piece) {
    MergePiece(piece, response);
    printed = printer.Advance(response);
    return printed.ok();
  });
  KVRELAY_RETURN_IF_ERROR(printed);
  KVRELAY_RETURN_IF_ERROR(Print(printer.EndLine()));
  KVRELAY_RETURN_IF_ERROR(streamed);
  return response;
}

// Prints the text as it comes, unless the flags ask for JSON.
absl::StatusOr<v1::GenerateResponse> Send(const Client& client, const v1::GenerateRequest& request,
                                          const Options& options) {
  if (!options.function.marker.empty()) {
    return GenerateWithFunction(client, request, options.function, /*prints=*/!options.json);
  }
  return options.json ? client.Generate(request) : StreamText(client, request);
}

// Sends the request and prints the answer in the form that the flags ask for.
absl::StatusOr<v1::GenerateResponse> Answer(const Client& client,
                                            const v1::GenerateRequest& request,
                                            const Options& options) {
  KVRELAY_ASSIGN_OR_RETURN(v1::GenerateResponse response, Send(client, request, options));
  KVRELAY_RETURN_IF_ERROR(Print(options.json ? JsonLine(response) : FormatLogprobs(response)));
  if (options.stats) std::cerr << FormatStats(response);
  return response;
}

struct ChatState {
  // Its chat is what a turn sends before its own message: the conversation so far, or the part that
  // the session lacks.
  v1::GenerateRequest request;
  std::deque<v1::ToolCall> unanswered_calls;
};

// Takes a line as the result of the next unanswered call, or else as a question, and gets an answer
// once no call is left. `conversation` is updated only on success.
absl::Status TakeTurn(const Client& client, const std::string& line, const Options& options,
                      ChatState& conversation) {
  KVRELAY_ASSIGN_OR_RETURN(const std::string text, DecodeText(line));
  KVRELAY_RETURN_IF_ERROR(CheckUtf8(text));
  ChatState next = conversation;
  v1::Chat& chat = *next.request.mutable_chat();
  std::deque<v1::ToolCall>& calls = next.unanswered_calls;
  AddMessage(chat, calls.empty() ? "user" : "tool", text);
  if (!calls.empty()) {
    chat.mutable_messages()->rbegin()->set_tool_call_id(calls.front().id());
    calls.pop_front();
  }
  if (calls.empty()) {
    KVRELAY_ASSIGN_OR_RETURN(const v1::GenerateResponse response,
                             Answer(client, next.request, options));
    if (response.choices().empty()) return absl::InternalError("the worker sent no answer");
    const v1::Choice& choice = response.choices(0);
    AddMessage(chat, "assistant", choice.text());
    v1::ChatMessage& answer = *chat.mutable_messages()->rbegin();
    if (!choice.reasoning().empty()) answer.set_reasoning(choice.reasoning());
    for (const v1::ToolCallPiece& piece : choice.tool_calls()) {
      *answer.add_tool_calls() = calls.emplace_back(piece.call());
    }
    if (!next.request.session_id().empty()) chat.clear_messages();
  }
  conversation = std::move(next);
  return absl::OkStatus();
}

absl::Status ClearChat(const Client& client, const Options& options, ChatState& conversation) {
  v1::GenerateRequest& request = conversation.request;
  if (!request.session_id().empty()) {
    v1::EditSessionRequest edit;
    edit.set_session_id(request.session_id());
    edit.mutable_clear();
    KVRELAY_RETURN_IF_ERROR(client.EditSession(edit).status());
  }
  *request.mutable_chat() = NewChat(options);
  conversation.unanswered_calls.clear();
  return absl::OkStatus();
}

// Runs the chat loop. With an empty `session_id`, the conversation is kept in this process.
absl::Status Converse(const Client& client, const Options& options, const std::string& session_id) {
  ChatState conversation{options.request};
  v1::GenerateRequest& request = conversation.request;
  request.set_session_id(session_id);
  *request.mutable_chat() = NewChat(options);
  if (!session_id.empty()) {
    KVRELAY_RETURN_IF_ERROR(DropRepeatedSystemMessage(client, session_id, *request.mutable_chat()));
  }
  const bool interactive = isatty(STDIN_FILENO) == 1;
  if (interactive) std::cerr << "/clear forgets the conversation; /exit or Ctrl-D leaves.\n";
  while (true) {
    const std::deque<v1::ToolCall>& calls = conversation.unanswered_calls;
    if (interactive)
      std::cerr << (calls.empty() ? "" : Cat("result of ", calls.front().name())) << "> ";
    std::string line;
    if (!std::getline(std::cin, line)) break;
    if (line.ends_with('\r')) line.pop_back();
    if (line == "/exit") return absl::OkStatus();
    if (line.empty()) continue;
    const absl::Status status = line == "/clear" ? ClearChat(client, options, conversation)
                                                 : TakeTurn(client, line, options, conversation);
    // No later turn could succeed once the session has gone.
    if (!status.ok() && (!interactive || absl::IsNotFound(status))) return status;
    if (!status.ok()) PrintError(status);
  }
  if (interactive) std::cerr << "\n";
  return absl::OkStatus();
}

}  // namespace

absl::Status Generate(const Options& options) {
  if (!HasPrompt(options) && (!options.session || options.request.resend())) {
    return InvalidArgument(
        "give a prompt with --prompt, --prompt-file, --token-ids or --embeddings");
  }
  KVRELAY_ASSIGN_OR_RETURN(v1::GenerateRequest request, RequestWithPrompt(options));
  KVRELAY_ASSIGN_OR_RETURN(const Client client, Connect(options));
  if (!options.session) return Answer(client, request, options).status();

  const auto take_turn = [&](const std::string& id) -> absl::Status {
    request.set_session_id(id);
    if (request.has_chat() && !request.resend()) {
      KVRELAY_RETURN_IF_ERROR(DropRepeatedSystemMessage(client, id, *request.mutable_chat()));
    }
    return Answer(client, request, options).status();
  };
  if (HasPrompt(options)) return WithSession(client, *options.session, take_turn);
  KVRELAY_ASSIGN_OR_RETURN(const std::string id, FindSession(client, *options.session));
  return take_turn(id);
}

absl::Status Chat(const Options& options) {
  KVRELAY_ASSIGN_OR_RETURN(const Client client, Connect(options));
  const auto converse = [&](const std::string& id) { return Converse(client, options, id); };
  if (options.session) return WithSession(client, *options.session, converse);
  if (!options.request.has_window()) return converse("");

  // Without a session, each turn would slide the window over the whole conversation again.
  v1::CreateSessionRequest temporary;
  temporary.set_ttl_seconds(kTemporarySessionSeconds);
  KVRELAY_ASSIGN_OR_RETURN(const auto created, client.CreateSession(temporary));
  absl::Status status = converse(created.session().id());
  DeleteSession(client, created.session().id()).IgnoreError();
  return status;
}

}  // namespace kvrelay::command
