#include "client/command/session_flags.h"

#include "client/command/commands.h"
#include "client/command/flag_values.h"
#include "client/command/request_flags.h"
#include "common/base/status.h"

namespace kvrelay::command {
namespace {

using Edit = v1::EditSessionRequest;

// A subcommand whose first argument is a session.
FlagGroup AddCommandOnSession(const FlagGroup& family, const char* name, const char* help,
                              absl::Status (*action)(const Options&), Options& options) {
  const FlagGroup command = AddClientCommand(family, name, help, action, options);
  command.Value("session", "NAME", "A session's name or id", Store(options.session)).Required();
  return command;
}

void AddTtlFlag(const FlagGroup& command, Options& options) {
  command.Number<double>("--ttl", "Seconds that it outlives its last change; 0 is for ever",
                         [&options](double seconds) { options.ttl_seconds = seconds; });
}

void AddPositionsFlag(const FlagGroup& command, Edit& edit) {
  command.Value(
      "--positions", "MODE", "keep them, or compact them to close the gaps (keep)",
      [&edit](const std::string& value) {
        edit.set_positions(value == "keep" ? v1::POSITION_MODE_KEEP : v1::POSITION_MODE_COMPACT);
        if (value == "keep" || value == "compact") return absl::OkStatus();
        return InvalidArgument("\"", value, "\" is not keep or compact");
      });
}

FlagSetter StoreMessage(std::optional<std::string>& target) {
  return [&target](const std::string& value) {
    return target ? InvalidArgument("append one turn at a time") : StoreText(target)(value);
  };
}

absl::Status AppendIndices(Edit& edit, const std::string& value) {
  KVRELAY_ASSIGN_OR_RETURN(const std::vector<Token> indices, ParseTokenIds(value, "an index"));
  edit.mutable_gather()->mutable_indices()->Add(indices.begin(), indices.end());
  return absl::OkStatus();
}

absl::Status ClearSession(const Options& options) {
  Options clearing = options;
  clearing.edit.mutable_clear();
  return EditSession(clearing);
}

void AddAppend(const FlagGroup& family, Options& options) {
  const FlagGroup append = AddCommandOnSession(
      family, "append", "Add to a session without generating; a new name creates it",
      AppendToSession, options);
  const FlagGroup prompt = append.Under("Prompt");
  const DeclaredFlag user =
      prompt.Value("--user", "TEXT", "A user message", StoreMessage(options.user));
  prompt.Value("--assistant", "TEXT", "An assistant message after it",
               StoreMessage(options.assistant));
  AddPromptFlags(append, {AddTextArgument(append, options), AddTokenIdsFlag(append, options), user},
                 options);
  AddEmbeddingsFlag(append, options);
  AddResendFlag(append, options);
  AddWindowFlag(append, options);
}

void AddEdits(const FlagGroup& family, Options& options) {
  Edit& edit = options.edit;
  const auto add = [&](const char* name, const char* help) {
    return AddCommandOnSession(family, name, help, EditSession, options);
  };
  add("pop", "Drop tokens from the end")
      .Field("count", "How many", edit, &Edit::set_pop)
      .Required();
  add("truncate", "Keep the first tokens")
      .Field("length", "How many", edit, &Edit::set_truncate)
      .Required();

  const FlagGroup remove = add("remove", "Drop the tokens [start, stop)");
  remove
      .Number<int>("start", "The first to drop, from 0",
                   [&edit](int n) { edit.mutable_remove()->set_start(n); })
      .Required();
  remove
      .Number<int>("stop", "The first to keep after them",
                   [&edit](int n) { edit.mutable_remove()->set_stop(n); })
      .Required();
  AddPositionsFlag(remove, edit);

  const FlagGroup gather = add("gather", "Keep the tokens at some indices");
  gather
      .Value("indices", "INDICES", "Ascending from 0, apart or as a comma list",
             std::bind_front(AppendIndices, std::ref(edit)))
      .Many()
      .Required();
  gather.Number<int>("--offset", "Also keep this many tokens from the start (0)",
                     [&edit](int n) { edit.mutable_gather()->set_offset(n); });
  AddPositionsFlag(gather, edit);

  const FlagGroup window = add("window", "Keep the first and the last frames");
  window.Number<int>("--sink", "Frames to keep from the start (0)",
                     [&edit](int n) { edit.mutable_window()->set_sink(n); });
  window
      .Number<int>("--recent", "Frames to keep from the end",
                   [&edit](int n) { edit.mutable_window()->set_recent(n); })
      .Required();
  window.Number<int>("--frame-tokens", "Tokens in a frame (16)",
                     [&edit](int n) { edit.mutable_window()->set_frame_tokens(n); });
  AddPositionsFlag(window, edit);

  AddCommandOnSession(family, "clear", "Drop every token and message", ClearSession, options);
  add("ttl", "Set how long a session outlives its last change")
      .Field("seconds", "0 is for ever", edit, &Edit::set_ttl_seconds)
      .Required();
}

void AddFileCommands(const FlagGroup& family, Options& options) {
  const auto add = [&](const char* name, const char* help, absl::Status (*action)(const Options&)) {
    const FlagGroup command = AddClientCommand(family, name, help, action, options);
    command
        .Value("arguments", "NAME... FILE", "A session for each sequence, then the file",
               Append(options.words))
        .Many()
        .Required();
    return command;
  };
  AddFormatFlags(add("export", "Save sessions as a state dict", ExportSessions), options.format);
  const FlagGroup import =
      add("import", "Load a state dict; a new name creates a session", ImportSessions);
  import.Switch("--trust-geometry", "Accept a file without a fingerprint if its shapes fit",
                options.trust_geometry);
  import.Switch("--replace", "Allow it to replace the tokens and messages that NAME has",
                options.replace);
  AddTtlFlag(import, options);
}

}  // namespace

void AddSessionCommands(const FlagGroup& program, Options& options) {
  const FlagGroup family = program.Subcommand("session", "Keep, branch, edit and save KV caches");
  AddClientCommand(family, "list", "List the sessions and their totals", ListSessions, options);
  AddCommandOnSession(family, "info", "Show a session", ShowSession, options)
      .Switch("--contents", "Also its tokens, positions and messages", options.with_contents);

  const FlagGroup create = AddClientCommand(
      family, "create", "Make an empty session and print its id", CreateSession, options);
  create.Value("name", "NAME", "Its name (none)", Store(options.session));
  AddTtlFlag(create, options);
  AddAppend(family, options);

  const FlagGroup fork =
      AddCommandOnSession(family, "fork", "Branch a session, copying no KV", ForkSession, options);
  fork.Value("name", "NAME", "The new session's name", Store(*options.fork.mutable_name()))
      .Required();
  fork.Field("--length", "The tokens that it gets from the start (all)", options.fork,
             &v1::ForkSessionRequest::set_length);
  AddTtlFlag(fork, options);

  AddEdits(family, options);
  AddClientCommand(family, "delete", "Delete sessions", DeleteSessions, options)
      .Value("sessions", "NAME...", "Names or ids", Append(options.words))
      .Many()
      .Required();
  AddFileCommands(family, options);
}

}  // namespace kvrelay::command
