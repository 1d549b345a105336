// The `kvrelay` command: its subcommands, and which flags each takes.
#include <unistd.h>

#include <csignal>

#include "client/command/commands.h"
#include "client/command/doctor.h"
#include "client/command/flag_values.h"
#include "client/command/json_output.h"
#include "client/command/request_flags.h"
#include "client/command/session_flags.h"
#include "client/command/text_output.h"
#include "client/command/up_flags.h"
#include "common/base/log.h"
#include "common/base/status.h"
#include "common/worker/fetch_model.h"

namespace kvrelay::command {
namespace {

absl::Status Pull(const std::string& model, bool json) {
  // As a container's first process it would ignore this. The next pull goes on from where it was.
  std::signal(SIGTERM, [](int number) { _exit(128 + number); });
  KVRELAY_ASSIGN_OR_RETURN(const std::filesystem::path path, FetchModel(model));
  return Print(json ? JsonLine("path", path.string()) : path.string() + "\n");
}

void AddModelCommands(const FlagGroup& program, Options& options, UpOptions& up) {
  AddUpFlags(program.Subcommand("up", "Run a prefill and a decode worker", [&] { return Up(up); })
                 .AlsoCalled("serve"),
             up);

  const FlagGroup pull = program.Subcommand("pull", "Download a model and print its folder",
                                            [&] { return Pull(up.model, options.json); });
  pull.Value("model,--model", "MODEL", "A hub id, such as org/name or org/name@revision",
             Store(up.model))
      .FromEnvironment()
      .Required();
  pull.Switch("--json", "Print one line of JSON", options.json);

  AddClientCommand(program, "doctor", "Check this machine, and with --target the workers", Doctor,
                   options);
}

void AddGeneratingCommands(const FlagGroup& program, Options& options) {
  const auto add_session = [&](const FlagGroup& command) {
    return command.Under("Session").Value("--session", "NAME",
                                          "Continue this session; a new name creates it",
                                          Store(options.session));
  };
  const FlagGroup generate =
      AddClientCommand(program, "generate", "Continue a prompt", Generate, options);
  AddPromptFlags(generate, {AddTextArgument(generate, options), AddTokenIdsFlag(generate, options)},
                 options);
  AddEmbeddingsFlag(generate, options);
  const DeclaredFlag session = add_session(generate);
  AddResendFlag(generate, options).Needs(session);
  AddGenerationFlags(generate, options);
  generate.Under("Sampling")
      .Field("-n", "Choices, all forked from one prefill (1)", options.request,
             &v1::GenerateRequest::set_n);

  const FlagGroup chat =
      AddClientCommand(program, "chat", "Hold a conversation, one message a line", Chat, options);
  AddTemplateFlags(chat, options);
  add_session(chat);
  AddGenerationFlags(chat, options);
}

void AddOtherCommands(const FlagGroup& program, Options& options) {
  const auto add = [&](const char* name, const char* help, absl::Status (*action)(const Options&)) {
    return AddClientCommand(program, name, help, action, options);
  };
  const auto add_no_special_tokens = [&](const FlagGroup& command) {
    command.Switch("--no-special-tokens", "Add no special tokens, such as BOS",
                   options.no_special_tokens);
  };

  const FlagGroup prefill =
      add("prefill", "Save a prefill worker's KV for a prompt to a file", Prefill);
  prefill.Value("file", "FILE", "The state dict to write", Store(options.file)).Required();
  prefill
      .Value("--prefill", "HOST:PORT", "A prefill worker, or a comma list (those of --target)",
             Store(options.prefill_target))
      .FromEnvironment();
  AddPromptFlags(prefill, {AddTokenIdsFlag(prefill, options)}, options);
  AddFormatFlags(prefill, options.format);

  const FlagGroup embed = add("embed", "Print the input embeddings of a text, as JSON", Embed);
  AddPromptFlags(embed, {AddTextArgument(embed, options), AddTokenIdsFlag(embed, options)},
                 options);
  add_no_special_tokens(embed);

  const FlagGroup tokenize = add("tokenize", "Turn text into token ids", Tokenize);
  AddPromptFlags(tokenize, {AddTextArgument(tokenize, options)}, options);
  add_no_special_tokens(tokenize);

  const FlagGroup detokenize = add("detokenize", "Turn token ids into text", Detokenize);
  detokenize
      .Value("ids,--token-ids", "IDS", "Token ids, apart or as a comma list",
             AppendIds(options.token_ids))
      .Many();
  detokenize.Switch("--skip-special-tokens", "Leave special tokens out",
                    options.skip_special_tokens);

  add("info", "Show a worker's model and cache statistics", Info);
}

int Main(int argc, char** argv) {
  ConfigureLog("kvrelay", LogLevel::kInfo);
  Options options;
  UpOptions up;
  CommandLine command_line("Runs and queries a language model whose prefill and decode are apart.",
                           "kvrelay");
  const FlagGroup program = command_line.flags();
  AddModelCommands(program, options, up);
  AddGeneratingCommands(program, options);
  AddSessionCommands(program, options);
  AddOtherCommands(program, options);
  if (const std::optional<int> exit_code = command_line.Parse(argc, argv)) return *exit_code;
  const absl::Status status = command_line.RunSubcommand();
  if (!status.ok()) PrintError(status);
  return status.ok() ? 0 : 1;
}

}  // namespace
}  // namespace kvrelay::command

int main(int argc, char** argv) { return kvrelay::command::Main(argc, argv); }
