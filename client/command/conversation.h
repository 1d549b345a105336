#pragma once

#include <absl/status/status.h>

#include <deque>
#include <optional>
#include <string>

#include "client/command/options.h"

namespace kvrelay::command {

// The turns of `kvrelay chat`, whose answers it prints. A method that fails leaves the conversation
// as it was, or else says what has changed.
class Conversation {
 public:
  // `client` and `options` must outlive it. With an empty `session_id`, the conversation is kept in
  // this process.
  static absl::StatusOr<Conversation> Open(const Client& client, const Options& options,
                                           const std::string& session_id);

  // The name of the tool whose result is to come next, or an empty string.
  std::string awaited_tool() const { return calls_.empty() ? "" : calls_.front().name(); }

  // Takes `line` as that result, or else as a question, and gets an answer once no call is left.
  absl::Status Say(const std::string& line);
  // Asks again for the latest answer, which may have failed, and replaces it.
  absl::Status Retry();
  // Copies the conversation to a new session.
  absl::Status Fork(const std::string& name) const;
  absl::Status Clear();

 private:
  Conversation(const Client& client, const Options& options)
      : client_(client), options_(options), request_(options.request) {}

  bool has_session() const { return !request_.session_id().empty(); }
  absl::StatusOr<v1::Session> DescribeSession() const;
  absl::Status Ask(v1::Chat chat);
  // Takes in an answer to `chat`.
  absl::Status Keep(v1::Chat chat, const v1::GenerateResponse& response);
  // A stop may reach the worker after the turn has ended there. Fails if the session is no longer
  // as it was `before`.
  absl::Status CheckTurnWasDropped(const v1::Session& before);
  absl::Status ReplaceAnswerInSession();

  const Client& client_;
  const Options& options_;
  // Its chat is what a turn sends before its own message: the conversation so far, or the part that
  // the session lacks.
  v1::GenerateRequest request_;
  std::deque<v1::ToolCall> calls_;  // Those of the latest answer that have no result yet.
  std::optional<v1::Chat> last_asked_;
  // Set if the session has an answer to `last_asked_`.
  struct StoredAnswer {
    v1::GenerateResponse response;
    v1::Session session;  // As it was just after that answer.
  };
  std::optional<StoredAnswer> stored_answer_;
};

}  // namespace kvrelay::command
