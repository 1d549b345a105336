// The `kvrelay` command: its subcommands, and which flags each takes.
#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>
#include <unistd.h>

#include <csignal>

#include "client/command/commands.h"
#include "client/command/doctor.h"
#include "client/command/json_output.h"
#include "client/command/request_flags.h"
#include "client/command/session_flags.h"
#include "client/command/text_output.h"
#include "client/command/up.h"
#include "common/base/log.h"
#include "common/base/status.h"
#include "common/hub/hub.h"

namespace kvrelay::command {
namespace {

void AddUpFlags(const Flags& command, UpOptions& up) {
  command.Value("--model", "MODEL", "A hub id, a folder or a weights file", Store(up.model))
      .Env("KVRELAY_MODEL")
      .Required();
  const auto pass = [&](WorkerFlags& to, const std::string& name, const char* type,
                        const char* help) {
    const Flags flags = command.Under(&to == &up.shared ? "Both workers" : "The decode worker");
    const std::string suffix = absl::StrReplaceAll(name.substr(2), {{"-", "_"}});
    flags.Value(name, type, help, [&to, name](const auto& value) { return Store(to[name])(value); })
        .Env("KVRELAY_" + absl::AsciiStrToUpper(suffix));
  };
  pass(up.decode_only, "--listen", "HOST:PORT", "gRPC; port 0 picks a free one (127.0.0.1:7100)");
  pass(up.decode_only, "--http", "HOST:PORT", "HTTP (loopback, at the gRPC port + 1000)");
  pass(up.decode_only, "--admin", "HOST:PORT", "A second listener, for probes and /metrics");
  pass(up.decode_only, "--remote-prefill-min", "N",
       "Uncached tokens from which prefill goes remote (0: always)");
  pass(up.decode_only, "--prefill-timeout", "SECONDS", "The longest wait for the next KV");
  pass(up.decode_only, "--wire-dtype", "TYPE", "The element type of KV on the wire");
  pass(up.decode_only, "--history-upload", "on|off", "Send prefill the session KV that it lacks");
  pass(up.decode_only, "--state-dir", "FOLDER|off",
       "Where sessions are kept (your state folder); off keeps them in memory only");
  pass(up.decode_only, "--max-sessions", "N", "Sessions at one time");
  pass(up.decode_only, "--session-ttl", "SECONDS", "How long a session outlives its last change");
  pass(up.decode_only, "--session-memory", "SIZE", "The KV of edited and imported sessions");
  pass(up.decode_only, "--draft-tokens", "N", "The most drafts of a sequence in a step (0: none)");
  pass(up.decode_only, "--draft-model", "MODEL", "A small model to draft with");
  pass(up.decode_only, "--served-model-name", "NAME", "The model's name in the OpenAI API");
  pass(up.decode_only, "--api-keys-file", "FILE", "Keys of which a client must have one");
  // The worker reads these two from the environment itself.
  const Flags decode = command.Under("The decode worker");
  decode.Switch("--allow-anonymous", "Listen beyond loopback without keys or client certificates",
                [&up] { up.decode_arguments.emplace_back("--allow-anonymous"); });
  decode.Value("--allow-origin", "ORIGIN", "Web pages that may call the HTTP API; repeatable",
               [&up](const std::string& origin) {
                 up.decode_arguments.emplace_back("--allow-origin");
                 return Append(up.decode_arguments)(origin);
               });
  pass(up.shared, "--worker-key-file", "FILE",
       "The key with which decode calls prefill (with --api-keys-file, a random one)");
  pass(up.shared, "--tls-cert", "FILE", "The workers' certificate; turns on TLS");
  pass(up.shared, "--tls-key", "FILE", "Its private key");
  pass(up.shared, "--tls-ca", "FILE", "Signs it (default --tls-client-ca, or the system's)");
  pass(up.shared, "--tls-peer-name", "NAME", "A name in it, unless it has 127.0.0.1");
  pass(up.shared, "--tls-client-ca", "FILE",
       "Demands of every caller a certificate that this has signed");
  pass(up.shared, "--threads", "N", "Compute threads of each worker");
  pass(up.shared, "--device", "DEVICE", "Where to compute");
  pass(up.shared, "--gpu-memory", "SIZE|N%",
       "The most of a GPU's memory that each worker uses (45%)");
  pass(up.shared, "--gpu-layers", "N", "The layers on the GPU; the rest run on the CPU");
  pass(up.shared, "--offload-dir", "FOLDER", "Maps the CPU's weights from files in this folder");
  pass(up.shared, "--weights", "TYPE", "auto, int8 or int4");
  pass(up.shared, "--weight-cache", "FOLDER|off", "Where quantised weights are kept");
  pass(up.shared, "--cpu-target", "NAME", "An instruction set, such as avx2");
  pass(up.shared, "--kv-dtype", "TYPE", "The element type of the KV cache");
  pass(up.shared, "--kv-memory", "SIZE", "The KV cache of each worker, such as 512MiB");
  pass(up.shared, "--kv-layout", "LAYOUT", "paged, contiguous or contiguous-by-layer");
  pass(up.shared, "--kv-idle-time", "SECONDS", "How long unused cached pages keep their memory");
  pass(up.shared, "--page-size", "N", "Tokens in a KV page");
  pass(up.shared, "--max-context", "N", "The most tokens, prompt and output, in a choice");
  pass(up.shared, "--prefill-chunk", "N", "Prompt tokens computed in one step");
  pass(up.shared, "--max-batch", "N", "Sequences in a step");
  pass(up.shared, "--max-requests", "N", "Requests queued or running");
  pass(up.shared, "--stall-timeout", "SECONDS", "Silence after which a transfer is given up");
  pass(up.shared, "--log-level", "LEVEL", "debug, info, warning or error");
  pass(up.shared, "--log-format", "FORMAT", "text or json");
}

absl::Status Pull(const std::string& model, bool json) {
  // As a container's first process it would ignore this. The next pull goes on from where it was.
  std::signal(SIGTERM, [](int number) { _exit(128 + number); });
  KVRELAY_ASSIGN_OR_RETURN(const std::filesystem::path path, ResolveModel(model));
  return Print(json ? JsonLine("path", path.string()) : path.string() + "\n");
}

void AddModelCommands(const Flags& program, Options& options, UpOptions& up) {
  AddUpFlags(program.Subcommand("up", "Run a prefill and a decode worker", [&] { return Up(up); }),
             up);

  const Flags pull = program.Subcommand("pull", "Download a model and print its folder",
                                        [&] { return Pull(up.model, options.json); });
  pull.Value("model,--model", "MODEL", "A hub id, such as org/name or org/name@revision",
             Store(up.model))
      .Env("KVRELAY_MODEL")
      .Required();
  pull.Switch("--json", "Print one line of JSON", options.json);

  program
      .Subcommand("doctor", "Show this machine's devices, libraries and transports",
                  [&] { return Doctor(options.json); })
      .Switch("--json", "Print one line of JSON", options.json);
}

void AddGeneratingCommands(const Flags& program, Options& options) {
  const auto add_session = [&](const Flags& command) {
    return command.Under("Session").Value("--session", "NAME",
                                          "Continue this session; a new name creates it",
                                          Store(options.session));
  };
  const Flags generate =
      AddClientCommand(program, "generate", "Continue a prompt", Generate, options);
  AddPromptFlags(generate, {AddTokenIdsFlag(generate, options)}, options);
  AddEmbeddingsFlag(generate, options);
  const Flag session = add_session(generate);
  AddResendFlag(generate, options).Needs(session);
  AddGenerationFlags(generate, options);
  generate.Under("Sampling")
      .Field("-n", "Choices, all forked from one prefill (1)", options.request,
             &v1::GenerateRequest::set_n);

  const Flags chat =
      AddClientCommand(program, "chat", "Hold a conversation, one message a line", Chat, options);
  AddTemplateFlags(chat, options);
  add_session(chat);
  AddGenerationFlags(chat, options);
}

void AddOtherCommands(const Flags& program, Options& options) {
  const auto add = [&](const char* name, const char* help, absl::Status (*action)(const Options&)) {
    return AddClientCommand(program, name, help, action, options);
  };
  const auto add_no_special_tokens = [&](const Flags& command) {
    command.Switch("--no-special-tokens", "Add no special tokens, such as BOS",
                   options.no_special_tokens);
  };

  const Flags prefill =
      add("prefill", "Save a prefill worker's KV for a prompt to a file", Prefill);
  prefill.Value("file", "FILE", "The state dict to write", Store(options.file)).Required();
  prefill
      .Value("--prefill", "HOST:PORT", "A prefill worker, or a comma list (those of --target)",
             Store(options.prefill_target))
      .Env("KVRELAY_PREFILL");
  AddPromptFlags(prefill, {AddTokenIdsFlag(prefill, options)}, options);
  AddFormatFlags(prefill, options.format);

  const Flags embed = add("embed", "Print the input embeddings of a text, as JSON", Embed);
  AddPromptFlags(embed, {AddTextArgument(embed, options), AddTokenIdsFlag(embed, options)},
                 options);
  add_no_special_tokens(embed);

  const Flags tokenize = add("tokenize", "Turn text into token ids", Tokenize);
  AddPromptFlags(tokenize, {AddTextArgument(tokenize, options)}, options);
  add_no_special_tokens(tokenize);

  const Flags detokenize = add("detokenize", "Turn token ids into text", Detokenize);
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
  const auto declare = [&](const Flags& program) {
    AddModelCommands(program, options, up);
    AddGeneratingCommands(program, options);
    AddSessionCommands(program, options);
    AddOtherCommands(program, options);
  };
  return Flags::Run(
      argc, argv, "Runs and queries a language model whose prefill and decode are apart.", declare);
}

}  // namespace
}  // namespace kvrelay::command

int main(int argc, char** argv) { return kvrelay::command::Main(argc, argv); }
