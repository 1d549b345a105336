// Calls on sessions, in few words. Those that return no status expect success.
#pragma once

#include <google/protobuf/text_format.h>

#include "common/base/check.h"
#include "tests/end_to_end/requests.h"
#include "tests/support/status.h"

namespace kvrelay::test {

template <typename Message>
Message Parse(const std::string& text) {
  Message message;
  KVRELAY_CHECK(google::protobuf::TextFormat::MergeFromString(text, &message));
  return message;
}

// A chat of one question, for at most 12 greedy tokens.
inline v1::GenerateRequest Ask(const std::string& question, const std::string& more = "") {
  return Parse<v1::GenerateRequest>(Cat("sampling { temperature: 0 } stopping { max_tokens: 12 } ",
                                        more, " chat { messages { role: 'user' content: '",
                                        question, "' } }"));
}

inline Tokens Join(Tokens first, const Tokens& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// Requests are in protobuf's text format, without the id.
struct TestSession {
  explicit TestSession(const Client& owner, const std::string& request = "")
      : client(owner),
        id(client.CreateSession(Parse<v1::CreateSessionRequest>(request)).value().session().id()) {}
  TestSession(const Client& owner, const v1::Session& session) : client(owner), id(session.id()) {}

  template <typename Message>
  Message With(const std::string& text) const {
    return Parse<Message>(Cat("session_id: '", id, "' ", text));
  }
  v1::GenerateRequest Turn(v1::GenerateRequest request) const {
    request.set_session_id(id);
    return request;
  }

  v1::GenerateResponse Generate(const v1::GenerateRequest& request) const {
    return Succeed(client.Generate(Turn(request)));
  }
  v1::AppendToSessionResponse Append(const Tokens& tokens) const {
    auto request = With<v1::AppendToSessionRequest>("");
    request.mutable_token_ids()->mutable_ids()->Add(tokens.begin(), tokens.end());
    return client.AppendToSession(request).value();
  }
  absl::StatusOr<v1::EditSessionResponse> Edit(const std::string& edit) const {
    return client.EditSession(With<v1::EditSessionRequest>(edit));
  }
  TestSession Fork(const std::string& request = "") const {
    return {client, client.ForkSession(With<v1::ForkSessionRequest>(request)).value().session()};
  }
  absl::Status Export(const std::filesystem::path& file, const std::string& format = "") const {
    return client.ExportSessions(
        Parse<v1::ExportSessionsRequest>(Cat("session_ids: '", id, "' ", format)), file);
  }

  v1::GetSessionResponse Get() const {
    return client.GetSession(With<v1::GetSessionRequest>("with_contents: true")).value();
  }
  Tokens tokens() const {
    const v1::GetSessionResponse contents = Get();
    return {contents.token_ids().begin(), contents.token_ids().end()};
  }
  std::string text() const {
    v1::DetokenizeRequest request;
    *request.mutable_token_ids() = Get().token_ids();
    return client.Detokenize(request).value().text();
  }

  Client client;
  std::string id;
};

inline TestSession Import(const Client& client, const std::filesystem::path& file) {
  return {client, client.ImportSessions(file, {}).value().sessions(0)};
}

}  // namespace kvrelay::test
