// `kvrelay chat`: its input, and the commands in that.
#include <absl/strings/ascii.h>
#include <unistd.h>

#include <algorithm>
#include <iostream>

#include "client/command/commands.h"
#include "client/command/conversation.h"
#include "client/command/interrupts.h"
#include "client/command/line_editor.h"
#include "client/command/session_lookup.h"
#include "client/command/text_output.h"
#include "common/base/status.h"
#include "common/flags/nearest_name.h"

namespace kvrelay::command {
namespace {

// The time to live of a chat's temporary session, in case the chat is killed before it can delete
// it.
constexpr double kTemporarySessionSeconds = 3600;

constexpr std::string_view kChatHelp =
    "/retry       asks again for the last answer\n"
    "/fork NAME   copies the conversation to a new session, for `kvrelay chat --session NAME`\n"
    "/clear       forgets the conversation\n"
    "/exit        leaves, as does Ctrl-D\n"
    "Ctrl-C stops an answer. The up arrow brings back earlier messages.\n";

std::string CommandOf(const std::string& line) {
  return std::string(absl::StripTrailingAsciiWhitespace(line));
}

// Refuses a lone word after a slash that is not a command, since it was probably meant as one.
absl::Status CheckSpelling(const std::string& command) {
  const std::vector<std::string> names = {"/clear", "/exit", "/fork", "/help", "/retry"};
  const bool is_word = command.size() > 1 && command.starts_with('/') &&
                       std::all_of(command.begin() + 1, command.end(), absl::ascii_isalpha);
  if (!is_word || std::ranges::count(names, command) > 0) return absl::OkStatus();
  return InvalidArgument(command, " is not a command; try ",
                         NearestName(command, names).value_or("/help"),
                         ", or put a space before it to send it");
}

// Any line that is not one of the commands is a message.
absl::Status TakeLine(Conversation& conversation, const std::string& line) {
  constexpr std::string_view kFork = "/fork ";
  const std::string command = CommandOf(line);
  if (command == "/help") std::cerr << kChatHelp;
  if (command == "/help" || line.empty()) return absl::OkStatus();
  if (command == "/clear") return conversation.Clear();
  if (command == "/retry") return conversation.Retry();
  if (command == "/fork") return InvalidArgument("/fork needs a name for the new session");
  if (!line.starts_with(kFork) || line.find('\n') != std::string::npos)
    return conversation.Say(line);
  std::string name = line.substr(kFork.size());
  absl::StripAsciiWhitespace(&name);
  KVRELAY_RETURN_IF_ERROR(conversation.Fork(name));
  std::cerr << "copied to the session " << name << "\n";
  return absl::OkStatus();
}

absl::Status ReadPipedLines(Conversation& conversation) {
  for (std::string line; std::getline(std::cin, line);) {
    if (line.ends_with('\r')) line.pop_back();
    if (CommandOf(line) == "/exit") break;
    KVRELAY_RETURN_IF_ERROR(TakeLine(conversation, line));
  }
  return absl::OkStatus();
}

absl::Status ReadTypedLines(Conversation& conversation) {
  std::cerr << "/help lists the commands; /exit or Ctrl-D leaves.\n";
  for (LineEditor editor;;) {
    const std::string tool = conversation.awaited_tool();
    const std::optional<std::string> line =
        editor.Read(tool.empty() ? "> " : Cat("result of ", tool, "> "));
    if (!line || CommandOf(*line) == "/exit") return absl::OkStatus();
    const Interrupts interrupts;
    absl::Status status = CheckSpelling(CommandOf(*line));
    if (status.ok()) status = TakeLine(conversation, *line);
    // No later turn could succeed once the session has gone.
    if (absl::IsNotFound(status)) return status;
    if (absl::IsCancelled(status) && Interrupts::HasCaught()) {
      std::cerr << "stopped, and left out of the conversation; /retry asks again\n";
    } else if (!status.ok()) {
      PrintError(status);
    }
  }
}

absl::Status Converse(const Client& client, const Options& options, const std::string& session_id) {
  KVRELAY_ASSIGN_OR_RETURN(Conversation conversation,
                           Conversation::Open(client, options, session_id));
  return isatty(STDIN_FILENO) == 1 ? ReadTypedLines(conversation) : ReadPipedLines(conversation);
}

}  // namespace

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
