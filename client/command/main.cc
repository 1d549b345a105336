// The `kvrelay` command: its flags. This is its only file that includes CLI11.
#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>

#include <CLI/CLI.hpp>
#include <functional>

#include "client/command/commands.h"
#include "client/command/input.h"
#include "client/command/json_output.h"
#include "client/command/text_output.h"
#include "client/command/up.h"
#include "common/base/log.h"
#include "common/base/status.h"
#include "common/base/version.h"
#include "common/model/hub/hub.h"

namespace kvrelay::command {
namespace {

constexpr int kFailure = 1;
constexpr int kUsageError = 2;

using Parser = std::function<absl::Status(const std::string&)>;

// Adds flags under one heading of a subcommand's help. Values are parsed here, not by CLI11, which
// reads 010 as 8 and whose handling of empty and negative values varies between releases.
class Flags {
 public:
  explicit Flags(CLI::App* app, std::string heading = "Options")
      : app_(app), heading_(std::move(heading)) {}

  // `parse` runs for each occurrence, in order.
  CLI::Option* Value(const std::string& name, const char* type, const char* help,
                     const Parser& parse) const {
    CLI::Option* option = app_->add_option(name)->description(help)->type_name(type);
    return option->group(heading_)->take_all()->each([parse](const std::string& value) {
      if (const absl::Status status = parse(value); !status.ok()) {
        throw CLI::ValidationError(MessageOf(status));
      }
    });
  }

  CLI::Option* Switch(const char* name, const char* help, std::function<void()> set) const {
    return app_->add_flag_callback(name, std::move(set), help)->group(heading_);
  }
  CLI::Option* Switch(const char* name, const char* help, bool& target) const {
    return Switch(name, help, [&target] { target = true; });
  }

  template <typename Message, typename Number>
  void Field(const char* name, const char* help, Message& message,
             void (Message::*set)(Number)) const {
    const char* type = std::is_integral_v<Number> ? "N" : "X";
    Value(name, type, help, [&message, set](const std::string& value) {
      const absl::StatusOr<Number> number = ParseNumber<Number>(value);
      if (number.ok()) (message.*set)(*number);
      return number.status();
    });
  }

 private:
  CLI::App* app_;
  std::string heading_;
};

template <typename String>
Parser Store(String& target) {
  return [&target](const std::string& value) {
    target = value;
    return absl::OkStatus();
  };
}

template <typename String>
Parser StoreText(String& target) {
  return [&target](const std::string& value) {
    target = value;
    return CheckUtf8(value);
  };
}

Parser AppendIds(std::optional<std::vector<Token>>& target) {
  return [&target](const std::string& value) -> absl::Status {
    KVRELAY_ASSIGN_OR_RETURN(const std::vector<Token> ids, ParseTokenIds(value));
    if (!target) target.emplace();
    target->insert(target->end(), ids.begin(), ids.end());
    return absl::OkStatus();
  };
}

absl::Status AppendIdsTo(google::protobuf::RepeatedField<Token>& target, const std::string& value) {
  KVRELAY_ASSIGN_OR_RETURN(const std::vector<Token> ids, ParseTokenIds(value));
  target.Add(ids.begin(), ids.end());
  return absl::OkStatus();
}

absl::Status AddLogitBias(v1::Sampling& sampling, std::string_view value) {
  const size_t equals = value.find('=');
  if (equals == std::string_view::npos) return InvalidArgument("\"", value, "\" is not ID=BIAS");
  KVRELAY_ASSIGN_OR_RETURN(const Token id, ParseNumber<Token>(value.substr(0, equals)));
  KVRELAY_ASSIGN_OR_RETURN(const float bias, ParseNumber<float>(value.substr(equals + 1)));
  (*sampling.mutable_logit_bias())[id] = bias;
  return absl::OkStatus();
}

absl::Status SetTimeout(ClientOptions& client, const std::string& value) {
  const double seconds = ParseNumber<double>(value).value_or(0);
  if (seconds < 1e-3 || seconds > 1e9) {
    return InvalidArgument("\"", value, "\" is not a number of seconds from 0.001 to 1e9");
  }
  client.timeout = std::chrono::milliseconds(std::llround(1e3 * seconds));
  return absl::OkStatus();
}

void AddClientFlags(CLI::App* app, Options& options) {
  const Flags flags(app);
  flags
      .Value("--target", "HOST:PORT", "A decode worker, or a comma list to try (127.0.0.1:7100)",
             Store(options.target))
      ->envname("KVRELAY_TARGET");
  flags.Value("--timeout", "SECONDS", "The limit on each request (none)",
              std::bind_front(SetTimeout, std::ref(options.client)));
  flags.Switch("--json", "Print one line of JSON", options.json);
}

void AddTemplateFlags(const Flags& flags, Options& options) {
  flags.Value("--system", "TEXT", "A system message for the chat template",
              StoreText(options.system));
  flags.Value("--template-variables", "JSON", "More variables for the chat template",
              StoreText(options.template_variables));
}

// `alternative` is the subcommand's third way to give a prompt.
void AddPromptFlags(CLI::App* app, CLI::Option* alternative, Options& options) {
  const Flags flags(app, "Prompt");
  CLI::Option* text = flags.Value("--prompt", "TEXT", "The prompt", StoreText(options.prompt));
  CLI::Option* file = flags.Value("--prompt-file", "FILE", "Read it from a file; - is stdin",
                                  Store(options.prompt_file));
  text->excludes(file);
  alternative->excludes(text)->excludes(file);
  flags.Switch("--chat", "Send it as a user message, through the chat template", options.chat);
  AddTemplateFlags(flags, options);
  flags.Switch("--no-generation-prompt", "Open no assistant turn after the message",
               options.no_generation_prompt);
}

void AddSamplingFlags(CLI::App* app, v1::Sampling& sampling) {
  using v1::Sampling;
  const Flags flags(app, "Sampling");
  flags.Field("--temperature", "0 is greedy (1)", sampling, &Sampling::set_temperature);
  flags.Field("--top-p", "Keep the likeliest tokens up to this mass (1)", sampling,
              &Sampling::set_top_p);
  flags.Field("--top-k", "Keep this many tokens (all)", sampling, &Sampling::set_top_k);
  flags.Field("--min-p", "Drop tokens below this share of the likeliest (0)", sampling,
              &Sampling::set_min_p);
  flags.Field("--repetition-penalty", "Counts prompt and output (1)", sampling,
              &Sampling::set_repetition_penalty);
  flags.Field("--presence-penalty", "From -2 to 2 (0)", sampling, &Sampling::set_presence_penalty);
  flags.Field("--frequency-penalty", "From -2 to 2 (0)", sampling,
              &Sampling::set_frequency_penalty);
  flags.Value("--logit-bias", "ID=BIAS", "Add to a token's logit; repeatable",
              std::bind_front(AddLogitBias, std::ref(sampling)));
  flags.Field("--seed", "Makes the answer repeatable (random)", sampling, &Sampling::set_seed);
}

void AddStoppingFlags(CLI::App* app, v1::Stopping& stopping) {
  const Flags flags(app, "Stopping");
  flags.Field("--max-tokens", "The most tokens in a choice (the context limit)", stopping,
              &v1::Stopping::set_max_tokens);
  flags.Field("--min-tokens", "Hold off every stop for this many tokens (0)", stopping,
              &v1::Stopping::set_min_tokens);
  flags.Value("--stop", "TEXT", "Stop at this text; repeatable",
              [&](const std::string& value) { return StoreText(*stopping.add_stop())(value); });
  flags.Value("--stop-token-ids", "IDS", "Stop at any of these tokens",
              std::bind_front(AppendIdsTo, std::ref(*stopping.mutable_stop_token_ids())));
  flags.Value("--stop-token-sequence", "IDS", "Stop at these tokens in a row; repeatable",
              [&](const std::string& value) {
                return AppendIdsTo(*stopping.add_stop_token_sequences()->mutable_ids(), value);
              });
  flags.Switch("--ignore-eos", "Run past the model's end tokens",
               [&] { stopping.set_ignore_eos(true); });
}

void AddGenerationFlags(CLI::App* app, Options& options) {
  v1::GenerateRequest& request = options.request;
  AddSamplingFlags(app, *request.mutable_sampling());
  AddStoppingFlags(app, *request.mutable_stopping());
  const Flags flags(app, "Output");
  flags.Field("--logprobs", "Print log-probabilities, with this many likeliest tokens", request,
              &v1::GenerateRequest::set_logprobs);
  flags.Switch("--keep-special-tokens", "Write special tokens into the text",
               [&] { request.set_keep_special_tokens(true); });
  flags.Value("--request-id", "TEXT", "A label for the reply and the worker's log",
              StoreText(*request.mutable_request_id()));
  flags.Switch("--stats", "Print on stderr where the time and the tokens went", options.stats);
}

void AddUpFlags(CLI::App* app, UpOptions& up) {
  Flags(app)
      .Value("--model", "MODEL", "A hub id, a folder or a weights file", Store(up.model))
      ->envname("KVRELAY_MODEL")
      ->required();
  const auto pass = [&](WorkerFlags& to, const std::string& name, const char* type,
                        const char* help) {
    const Flags flags(app, &to == &up.shared ? "Both workers" : "The decode worker");
    const std::string suffix = absl::StrReplaceAll(name.substr(2), {{"-", "_"}});
    flags
        .Value(name, type, help, [&to, name](const auto& value) { return Store(to[name])(value); })
        ->envname("KVRELAY_" + absl::AsciiStrToUpper(suffix));
  };
  pass(up.decode_only, "--listen", "HOST:PORT", "gRPC; port 0 picks a free one (127.0.0.1:7100)");
  pass(up.decode_only, "--http", "HOST:PORT", "HTTP (loopback, at the gRPC port + 1000)");
  pass(up.decode_only, "--remote-prefill-min", "N",
       "Uncached tokens from which prefill goes remote (0: always)");
  pass(up.shared, "--threads", "N", "Compute threads of each worker");
  pass(up.shared, "--device", "DEVICE", "Where to compute");
  pass(up.shared, "--weights", "TYPE", "auto, int8 or int4");
  pass(up.shared, "--kv-dtype", "TYPE", "The element type of the KV cache");
  pass(up.shared, "--kv-memory", "SIZE", "The KV cache of each worker, such as 512MiB");
  pass(up.shared, "--page-size", "N", "Tokens in a KV page");
  pass(up.shared, "--max-context", "N", "The most tokens, prompt and output, in a choice");
  pass(up.shared, "--prefill-chunk", "N", "Prompt tokens computed in one step");
  pass(up.shared, "--log-level", "LEVEL", "debug, info, warning or error");
}

absl::Status Pull(const std::string& model, bool json) {
  KVRELAY_ASSIGN_OR_RETURN(const std::filesystem::path path, ResolveModel(model));
  return Print(json ? JsonLine("path", path.string()) : path.string() + "\n");
}

// Parsing leaves the chosen subcommand in `run`.
void AddSubcommands(CLI::App& app, Options& options, UpOptions& up,
                    std::function<absl::Status()>& run) {
  const auto add = [&](const char* name, const char* help, std::function<absl::Status()> action) {
    return app.add_subcommand(name, help)->callback([&run, action] { run = action; });
  };
  const auto add_client = [&](const char* name, const char* help,
                              absl::Status (*action)(const Options&)) {
    CLI::App* subcommand = add(name, help, [&options, action] { return action(options); });
    AddClientFlags(subcommand, options);
    return subcommand;
  };

  AddUpFlags(add("up", "Run a prefill and a decode worker", [&] { return Up(up); }), up);

  const Flags pull(add("pull", "Download a model and print its folder",
                       [&] { return Pull(up.model, options.json); }));
  pull.Value("model,--model", "MODEL", "A hub id, such as org/name or org/name@revision",
             Store(up.model))
      ->envname("KVRELAY_MODEL")
      ->required();
  pull.Switch("--json", "Print one line of JSON", options.json);

  CLI::App* generate = add_client("generate", "Continue a prompt", Generate);
  CLI::Option* ids = Flags(generate, "Prompt")
                         .Value("--token-ids", "IDS", "The prompt as a comma list of token ids",
                                AppendIds(options.token_ids));
  AddPromptFlags(generate, ids, options);
  AddGenerationFlags(generate, options);
  Flags(generate, "Sampling")
      .Field("-n", "Choices, all forked from one prefill (1)", options.request,
             &v1::GenerateRequest::set_n);

  CLI::App* chat = add_client("chat", "Hold a conversation, one message a line", Chat);
  AddTemplateFlags(Flags(chat, "Prompt"), options);
  AddGenerationFlags(chat, options);

  CLI::App* tokenize = add_client("tokenize", "Turn text into token ids", Tokenize);
  CLI::Option* text = Flags(tokenize).Value("text", "TEXT", "The text", StoreText(options.prompt));
  AddPromptFlags(tokenize, text, options);
  Flags(tokenize).Switch("--no-special-tokens", "Add no special tokens, such as BOS",
                         options.no_special_tokens);

  const Flags detokenize(add_client("detokenize", "Turn token ids into text", Detokenize));
  detokenize
      .Value("ids,--token-ids", "IDS", "Token ids, apart or as a comma list",
             AppendIds(options.token_ids))
      ->allow_extra_args();
  detokenize.Switch("--skip-special-tokens", "Leave special tokens out",
                    options.skip_special_tokens);

  add_client("info", "Show a worker's model and cache statistics", Info);
}

int Main(int argc, char** argv) {
  ConfigureLog("kvrelay", LogLevel::kInfo);
  Options options;
  UpOptions up;
  std::function<absl::Status()> run;

  CLI::App app("Runs and queries a language model whose prefill and decode are apart.", "kvrelay");
  app.set_version_flag("--version", Cat("kvrelay ", Version()));
  app.require_subcommand(0, 1);
  app.get_formatter()->column_width(34);
  AddSubcommands(app, options, up, run);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageError;
  }
  if (!run) {
    std::cerr << app.help();
    return kUsageError;
  }
  const absl::Status status = run();
  if (!status.ok()) PrintError(status);
  return status.ok() ? 0 : kFailure;
}

}  // namespace
}  // namespace kvrelay::command

int main(int argc, char** argv) { return kvrelay::command::Main(argc, argv); }
