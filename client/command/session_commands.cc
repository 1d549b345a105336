// The subcommands of `kvrelay session`.
#include <algorithm>

#include "client/command/commands.h"
#include "client/command/json_output.h"
#include "client/command/prompt.h"
#include "client/command/session_lookup.h"
#include "client/command/text_output.h"
#include "common/base/status.h"

namespace kvrelay::command {
namespace {

using Words = std::vector<std::string>;

absl::Status PrintSession(const v1::Session& session, const Options& options) {
  return Print(options.json ? JsonLine(session) : FormatSessionSummary(session));
}

absl::StatusOr<Words> FindSessions(const Client& client, const Words& names) {
  Words ids;
  for (const std::string& name : names) {
    KVRELAY_ASSIGN_OR_RETURN(ids.emplace_back(), FindSession(client, name));
  }
  return ids;
}

// Returns all words but the last, which is the file.
absl::StatusOr<Words> NamesBeforeFile(const Words& words) {
  if (words.size() < 2) return InvalidArgument("give one or more sessions, and then the file");
  return Words(words.begin(), words.end() - 1);
}

// Detokenizes a session, leaving out the tokens that have no id.
absl::StatusOr<std::string> TextOf(const Client& client, const v1::GetSessionResponse& contents) {
  v1::DetokenizeRequest request;
  for (const Token token : contents.token_ids()) {
    if (token != kNoToken) request.add_token_ids(token);
  }
  KVRELAY_ASSIGN_OR_RETURN(const v1::DetokenizeResponse response, client.Detokenize(request));
  return response.text();
}

v1::AppendToSessionRequest AsAppend(const v1::GenerateRequest& turn) {
  v1::AppendToSessionRequest append;
  if (turn.has_text()) append.set_text(turn.text());
  if (turn.has_token_ids()) *append.mutable_token_ids() = turn.token_ids();
  if (turn.has_chat()) *append.mutable_chat() = turn.chat();
  if (turn.has_parts()) *append.mutable_parts() = turn.parts();
  if (turn.has_window()) *append.mutable_window() = turn.window();
  append.set_resend(turn.resend());
  return append;
}

}  // namespace

absl::Status ListSessions(const Options& options) {
  KVRELAY_ASSIGN_OR_RETURN(const Client client, Connect(options));
  KVRELAY_ASSIGN_OR_RETURN(const auto listed, client.ListSessions(v1::ListSessionsRequest()));
  return Print(options.json ? JsonLine(listed) : FormatSessionTable(listed));
}

absl::Status ShowSession(const Options& options) {
  KVRELAY_ASSIGN_OR_RETURN(const Client client, Connect(options));
  v1::GetSessionRequest request;
  KVRELAY_ASSIGN_OR_RETURN(*request.mutable_session_id(),
                           FindSession(client, options.session.value_or("")));
  request.set_with_contents(options.with_contents);
  KVRELAY_ASSIGN_OR_RETURN(const v1::GetSessionResponse response, client.GetSession(request));
  const v1::Session& session = response.session();
  if (!options.with_contents)
    return Print(options.json ? JsonLine(session) : FormatSession(session));
  if (options.json) return Print(SessionJsonLine(session, "contents", response));
  KVRELAY_ASSIGN_OR_RETURN(const std::string text, TextOf(client, response));
  return Print(FormatSession(session) + FormatContents(response, text));
}

absl::Status CreateSession(const Options& options) {
  v1::CreateSessionRequest request;
  if (options.session) {
    KVRELAY_RETURN_IF_ERROR(CheckSessionName(*options.session));
    request.set_name(*options.session);
  }
  if (options.ttl_seconds) request.set_ttl_seconds(*options.ttl_seconds);
  KVRELAY_ASSIGN_OR_RETURN(const Client client, Connect(options));
  KVRELAY_ASSIGN_OR_RETURN(const auto created, client.CreateSession(request));
  return Print(options.json ? JsonLine(created.session()) : created.session().id() + "\n");
}

absl::Status AppendToSession(const Options& options) {
  if (!HasPrompt(options) && !options.system) {
    return InvalidArgument(
        "give a text, --prompt-file, --token-ids, --embeddings, --system, --user or --assistant");
  }
  KVRELAY_ASSIGN_OR_RETURN(const v1::GenerateRequest turn, RequestWithPrompt(options));
  v1::AppendToSessionRequest request = AsAppend(turn);
  KVRELAY_ASSIGN_OR_RETURN(const Client client, Connect(options));
  return WithSession(
      client, options.session.value_or(""), [&](const std::string& id) -> absl::Status {
        request.set_session_id(id);
        if (request.has_chat() && !request.resend()) {
          KVRELAY_RETURN_IF_ERROR(DropRepeatedSystemMessage(client, id, *request.mutable_chat()));
        }
        KVRELAY_ASSIGN_OR_RETURN(const auto response, client.AppendToSession(request));
        return Print(options.json ? SessionJsonLine(response.session(), "usage", response.usage())
                                  : FormatSessionSummary(response.session()));
      });
}

absl::Status ForkSession(const Options& options) {
  v1::ForkSessionRequest request = options.fork;
  KVRELAY_RETURN_IF_ERROR(CheckSessionName(request.name()));
  if (options.ttl_seconds) request.set_ttl_seconds(*options.ttl_seconds);
  KVRELAY_ASSIGN_OR_RETURN(const Client client, Connect(options));
  KVRELAY_ASSIGN_OR_RETURN(*request.mutable_session_id(),
                           FindSession(client, options.session.value_or("")));
  KVRELAY_ASSIGN_OR_RETURN(const v1::ForkSessionResponse response, client.ForkSession(request));
  return PrintSession(response.session(), options);
}

absl::Status EditSession(const Options& options) {
  v1::EditSessionRequest request = options.edit;
  KVRELAY_ASSIGN_OR_RETURN(const Client client, Connect(options));
  KVRELAY_ASSIGN_OR_RETURN(*request.mutable_session_id(),
                           FindSession(client, options.session.value_or("")));
  KVRELAY_ASSIGN_OR_RETURN(const v1::EditSessionResponse response, client.EditSession(request));
  return PrintSession(response.session(), options);
}

absl::Status DeleteSessions(const Options& options) {
  KVRELAY_ASSIGN_OR_RETURN(const Client client, Connect(options));
  KVRELAY_ASSIGN_OR_RETURN(const Words ids, FindSessions(client, options.words));
  Words deleted;
  for (const std::string& id : ids) {
    if (std::ranges::find(deleted, id) != deleted.end()) continue;
    KVRELAY_RETURN_IF_ERROR(DeleteSession(client, id));
    deleted.push_back(id);
  }
  return Print(options.json ? JsonLine("deleted", deleted) : "");
}

absl::Status ExportSessions(const Options& options) {
  KVRELAY_ASSIGN_OR_RETURN(const Words names, NamesBeforeFile(options.words));
  const std::string& file = options.words.back();
  KVRELAY_ASSIGN_OR_RETURN(const Client client, Connect(options));
  KVRELAY_ASSIGN_OR_RETURN(const Words ids, FindSessions(client, names));
  v1::ExportSessionsRequest request;
  for (const std::string& id : ids) request.add_session_ids(id);
  request.set_dense(options.format.dense);
  request.set_page_size(options.format.page_size);
  request.set_dtype(options.format.dtype);
  KVRELAY_RETURN_IF_ERROR(client.ExportSessions(request, file));
  return Print(options.json ? JsonLine("path", file) : FormatSavedFile(file));
}

absl::Status ImportSessions(const Options& options) {
  KVRELAY_ASSIGN_OR_RETURN(const Words names, NamesBeforeFile(options.words));
  KVRELAY_ASSIGN_OR_RETURN(const Client client, Connect(options));
  const auto import = [&](v1::ImportOpen open) -> absl::Status {
    open.set_trust_geometry(options.trust_geometry);
    if (options.ttl_seconds) open.set_ttl_seconds(*options.ttl_seconds);
    KVRELAY_ASSIGN_OR_RETURN(const auto imported,
                             client.ImportSessions(options.words.back(), open));
    std::string lines;
    for (const v1::Session& session : imported.sessions()) lines += FormatSessionSummary(session);
    return Print(options.json ? JsonLine(imported) : lines);
  };
  const auto fill = [&](const std::string& id) {
    v1::ImportOpen open;
    open.set_session_id(id);
    open.set_replace(options.replace);
    return import(open);
  };
  const auto create = [&]() -> absl::Status {
    v1::ImportOpen open;
    for (const std::string& name : names) {
      KVRELAY_RETURN_IF_ERROR(CheckSessionName(name));
      open.add_names(name);
    }
    return import(open);
  };
  return names.size() == 1 ? UseOrCreate(client, names[0], fill, create, Contents::kGiven)
                           : create();
}

}  // namespace kvrelay::command
