#include "client/command/request_flags.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>

#include "client/command/flag_values.h"
#include "client/command/tool_flags.h"
#include "common/base/parse_number.h"
#include "common/base/status.h"

namespace kvrelay::command {
namespace {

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

absl::Status SetWindow(v1::GenerateRequest& request, const std::string& value) {
  const std::vector<std::string> words = absl::StrSplit(value, ',');
  if (words.size() < 2 || words.size() > 3) {
    return InvalidArgument("\"", value, "\" is not SINK,RECENT or SINK,RECENT,FRAME_TOKENS");
  }
  std::vector<int> numbers;
  for (const std::string& word : words) {
    KVRELAY_ASSIGN_OR_RETURN(numbers.emplace_back(), ParseNumber<int>(word));
  }
  v1::Window& window = *request.mutable_window() = v1::Window();
  window.set_sink(numbers[0]);
  window.set_recent(numbers[1]);
  if (numbers.size() == 3) window.set_frame_tokens(numbers[2]);
  return absl::OkStatus();
}

FlagSetter StoreMarker(std::string& target) {
  return [&target](const std::string& value) {
    return value.empty() ? InvalidArgument("it cannot be empty") : StoreText(target)(value);
  };
}

void AddSamplingFlags(const FlagGroup& command, v1::Sampling& sampling) {
  using v1::Sampling;
  const FlagGroup flags = command.Under("Sampling");
  flags.Field("--temperature", "0 is greedy (the model's, or 1)", sampling,
              &Sampling::set_temperature);
  flags.Field("--top-p", "Keep the likeliest tokens up to this mass (the model's, or 1)", sampling,
              &Sampling::set_top_p);
  flags.Field("--top-k", "Keep this many tokens; 0 is all (the model's, or all)", sampling,
              &Sampling::set_top_k);
  flags.Field("--min-p", "Drop tokens below this share of the likeliest (the model's, or 0)",
              sampling, &Sampling::set_min_p);
  flags.Field("--repetition-penalty", "Counts prompt and output (the model's, or 1)", sampling,
              &Sampling::set_repetition_penalty);
  flags.Field("--presence-penalty", "From -2 to 2 (0)", sampling, &Sampling::set_presence_penalty);
  flags.Field("--frequency-penalty", "From -2 to 2 (0)", sampling,
              &Sampling::set_frequency_penalty);
  flags.Value("--logit-bias", "ID=BIAS", "Add to a token's logit; repeatable",
              std::bind_front(AddLogitBias, std::ref(sampling)));
  flags.Field("--seed", "Makes the answer repeatable (random)", sampling, &Sampling::set_seed);
}

void AddStoppingFlags(const FlagGroup& command, v1::Stopping& stopping) {
  const FlagGroup flags = command.Under("Stopping");
  flags.Field("--max-tokens", "The most tokens in a choice (the model's, or the context limit)",
              stopping, &v1::Stopping::set_max_tokens);
  flags.Field("--min-tokens", "Hold off every stop for this many tokens (the model's, or 0)",
              stopping, &v1::Stopping::set_min_tokens);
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

DeclaredFlag AddFunctionFlags(const FlagGroup& command, InlineFunction& function) {
  const FlagGroup flags = command.Under("Inline function");
  const DeclaredFlag on =
      flags.Value("--on", "TEXT", "Inject after each place where the model writes this",
                  StoreMarker(function.marker));
  const DeclaredFlag text =
      flags.Value("--inject", "TEXT", "What to inject", StoreText(function.text));
  text.Needs(on);
  flags
      .Value("--tool", "COMMAND", "Inject what this prints, given the text before --on as input",
             Store(function.command))
      .Needs(on)
      .Excludes(text);
  flags
      .Value("--from", "TEXT", "The marker that opens a call, and the tool's input",
             StoreMarker(function.opening))
      .Needs(on);
  return on;
}

}  // namespace

FlagGroup AddClientCommand(const FlagGroup& parent, const char* name, const char* help,
                           absl::Status (*action)(const Options&), Options& options) {
  const FlagGroup flags =
      parent.Subcommand(name, help, [&options, action] { return action(options); });
  flags
      .Value("--target", "HOST:PORT",
             "A decode worker, or a comma list to try and resume on (127.0.0.1:7100)",
             Store(options.target))
      .FromEnvironment();
  flags.Value("--timeout", "SECONDS", "The limit on each request (none)",
              std::bind_front(SetTimeout, std::ref(options.client)));
  flags.Switch("--json", "Print one line of JSON", options.json);

  const FlagGroup security = flags.Under("Security");
  ClientOptions& client = options.client;
  security.Value("--api-key", "KEY", "One of the worker's --api-keys-file", Store(client.api_key))
      .FromEnvironment();
  security.Switch("--tls", "Use TLS, as each of the flags below implies", client.tls)
      .FromEnvironment();
  security
      .Value("--tls-ca", "FILE", "Signs the worker's certificate (the system's)",
             Store(client.tls_ca))
      .FromEnvironment();
  security.Value("--tls-cert", "FILE", "A certificate to show the worker", Store(client.tls_cert))
      .FromEnvironment();
  security.Value("--tls-key", "FILE", "Its private key", Store(client.tls_key)).FromEnvironment();
  security
      .Value("--tls-peer-name", "NAME", "The name in the worker's certificate (its host)",
             Store(client.tls_peer_name))
      .FromEnvironment();
  return flags;
}

FlagSetter AppendIds(std::optional<std::vector<Token>>& target) {
  return [&target](const std::string& value) -> absl::Status {
    KVRELAY_ASSIGN_OR_RETURN(const std::vector<Token> ids, ParseTokenIds(value));
    if (!target) target.emplace();
    target->insert(target->end(), ids.begin(), ids.end());
    return absl::OkStatus();
  };
}

DeclaredFlag AddTextArgument(const FlagGroup& command, Options& options) {
  return command.Value("text", "TEXT", "The text", StoreText(options.prompt));
}

DeclaredFlag AddTokenIdsFlag(const FlagGroup& command, Options& options) {
  return command.Under("Prompt").Value("--token-ids", "IDS",
                                       "The prompt as a comma list of token ids",
                                       AppendIds(options.token_ids));
}

void AddPromptFlags(const FlagGroup& command, std::initializer_list<DeclaredFlag> alternatives,
                    Options& options) {
  const FlagGroup flags = command.Under("Prompt");
  std::vector<DeclaredFlag> ways = alternatives;
  ways.push_back(flags.Value("--prompt", "TEXT", "The prompt", StoreText(options.prompt)));
  ways.push_back(flags.Value("--prompt-file", "FILE", "Read it from a file; - is stdin",
                             Store(options.prompt_file)));
  for (size_t i = 0; i < ways.size(); ++i) {
    for (size_t j = 0; j < i; ++j) ways[i].Excludes(ways[j]);
  }
  flags.Switch("--chat", "Send it as a user message, through the chat template", options.chat);
  AddTemplateFlags(command, options);
  flags.Switch("--no-generation-prompt", "Open no assistant turn after the message",
               options.no_generation_prompt);
  AddHistoryFlags(command, options);
}

void AddTemplateFlags(const FlagGroup& command, Options& options) {
  const FlagGroup flags = command.Under("Prompt");
  flags.Value("--system", "TEXT", "A system message for the chat template",
              StoreText(options.system));
  flags.Value("--template-variables", "JSON", "More variables for the chat template",
              StoreText(options.template_variables));
  flags.Switch("--parse-control-tokens",
               "Turn text such as <|im_end|> in a message into that token; for trusted text only",
               options.parse_control_tokens);
  AddToolFlags(command, options);
}

void AddEmbeddingsFlag(const FlagGroup& command, Options& options) {
  command.Under("Prompt").Value("--embeddings", "FILE",
                                "Begin with what `kvrelay embed` printed; - is stdin; repeatable",
                                Append(options.embeddings_files));
}

DeclaredFlag AddResendFlag(const FlagGroup& command, Options& options) {
  return command.Under("Session").Switch("--resend",
                                         "The prompt is the whole sequence, not what to add",
                                         [&options] { options.request.set_resend(true); });
}

DeclaredFlag AddWindowFlag(const FlagGroup& command, Options& options) {
  return command.Under("Session").Value("--window", "SINK,RECENT[,N]",
                                        "Keep only these first and last frames of N tokens (16)",
                                        std::bind_front(SetWindow, std::ref(options.request)));
}

void AddGenerationFlags(const FlagGroup& command, Options& options) {
  v1::GenerateRequest& request = options.request;
  AddSamplingFlags(command, *request.mutable_sampling());
  AddStoppingFlags(command, *request.mutable_stopping());
  AddStructuredOutputFlags(command, request);
  const FlagGroup flags = command.Under("Output");
  flags.Field("--logprobs", "Print log-probabilities, with this many likeliest tokens", request,
              &v1::GenerateRequest::set_logprobs);
  flags.Switch("--keep-special-tokens", "Write special tokens into the text",
               [&] { request.set_keep_special_tokens(true); });
  flags.Value("--request-id", "TEXT", "A label for the reply and the worker's log",
              StoreText(*request.mutable_request_id()));
  flags.Switch("--stats", "Print on stderr where the time and the tokens went", options.stats);
  const DeclaredFlag window = AddWindowFlag(command, options);
  AddFunctionFlags(command, options.function).Excludes(window);
}

void AddFormatFlags(const FlagGroup& command, PrefillFormat& format) {
  const FlagGroup flags = command.Under("File");
  flags.Value("--format", "FORMAT", "paged or dense (paged)", [&format](const std::string& value) {
    format.dense = value == "dense";
    if (format.dense || value == "paged") return absl::OkStatus();
    return InvalidArgument("\"", value, "\" is not paged or dense");
  });
  flags.Value("--page-size", "N", "Tokens in a page (the worker's)",
              [&format](const std::string& value) {
                format.page_size = ParseNumber<int>(value).value_or(0);
                if (format.page_size > 0) return absl::OkStatus();
                return InvalidArgument("\"", value, "\" is not a positive whole number");
              });
  flags.Value("--dtype", "TYPE", "f32, f16, bf16, int8 or fp8 (the worker's)",
              [&format](const std::string& value) {
                const bool is_known =
                    v1::DType_Parse("D_TYPE_" + absl::AsciiStrToUpper(value), &format.dtype);
                if (is_known && format.dtype != v1::D_TYPE_UNSPECIFIED) return absl::OkStatus();
                return InvalidArgument("\"", value, "\" is not f32, f16, bf16, int8 or fp8");
              });
}

}  // namespace kvrelay::command
