#include "bench/load/options.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>

#include "common/base/file.h"
#include "common/base/parse_number.h"
#include "common/base/status.h"

namespace kvrelay::load {
namespace {

constexpr int kMaxTokens = 1 << 22;

absl::StatusOr<double> ParsePositive(const std::string& text) {
  KVRELAY_ASSIGN_OR_RETURN(const double value, ParseNumber<double>(text));
  if (value >= 1e-6 && value <= 1e9) return value;
  return InvalidArgument("\"", text, "\" is not from 0.000001 to a billion");
}

absl::StatusOr<double> ParseZeroToTwo(const std::string& text) {
  KVRELAY_ASSIGN_OR_RETURN(const double value, ParseNumber<double>(text));
  if (value >= 0 && value <= 2) return value;
  return InvalidArgument("\"", text, "\" is not from 0 to 2");
}

absl::StatusOr<Limits> ParseLimits(const std::string& text) {
  const size_t equals = text.find('=');
  const std::string numbers = text.substr(equals + 1);
  const std::vector<std::string> parts = absl::StrSplit(numbers, ':');
  if (parts.size() != 2)
    return InvalidArgument("\"", text, "\" is not [NAME=]FIRST_TOKEN_MS:PER_TOKEN_MS");
  Limits limits{text.substr(0, equals)};
  KVRELAY_ASSIGN_OR_RETURN(limits.first_token_ms, ParsePositive(parts[0]));
  KVRELAY_ASSIGN_OR_RETURN(limits.per_token_ms, ParsePositive(parts[1]));
  return limits;
}

absl::StatusOr<std::pair<int, int>> ParseFleet(const std::string& text) {
  constexpr int kMaxWorkers = 1'000'000;
  const std::pair<std::string, std::string> parts = absl::StrSplit(text, absl::MaxSplits(':', 1));
  const int num_prefill = ParseNumber<int>(parts.first).value_or(-1);
  const int num_decode = ParseNumber<int>(parts.second).value_or(0);
  if (num_prefill >= 0 && num_decode > 0 && std::max(num_prefill, num_decode) <= kMaxWorkers) {
    return std::pair(num_prefill, num_decode);
  }
  return InvalidArgument("\"", text,
                         "\" is not PREFILL_WORKERS:DECODE_WORKERS, such as 2:3, or 0:4 unsplit");
}

template <typename T>
auto ListOf(absl::StatusOr<T> (*parse)(const std::string&)) {
  return [parse](const std::string& text) -> absl::StatusOr<std::vector<T>> {
    std::vector<T> items;
    for (const absl::string_view item : absl::StrSplit(text, ',')) {
      KVRELAY_ASSIGN_OR_RETURN(items.emplace_back(), parse(std::string(item)));
    }
    return items;
  };
}

std::vector<Flag> ReportFlags(Options& o) {
  return {ParsedFlag("limits", "[NAME=]MS:MS,...", o.limits, ListOf(ParseLimits),
                     "On the time to first token and per output token (default 2000:100)"),
          TextFlag("json", "FILE", o.json, "Write every figure and request; - is standard output"),
          TextFlag("csv", "FILE", o.csv, "Write a row for each request"),
          TextFlag("html", "FILE", o.html, "Write a report with charts"),
          TextFlag("svg", "FILE", o.svg, "Write the charts of attainment against rate")};
}

std::vector<Flag> TrafficFlags(Options& o) {
  return {
      TextFlag("target", "HOST:PORT,...|URL", o.target,
               "Decode workers, or an OpenAI-compatible server (default 127.0.0.1:7100)"),
      TextFlag("model-name", "NAME", o.model,
               "Over HTTP (default the first that the server lists)"),
      TextFlag("api-key", "KEY", o.client.api_key, "A bearer token"),
      TextFlag("api-key-file", "FILE", o.api_key_file, "A file that holds one"),
      SwitchFlag("tls", o.client.tls, "Use TLS over gRPC, as each of the next four implies"),
      TextFlag("tls-ca", "FILE", o.client.tls_ca,
               "Signs the server's certificate (default the system's)"),
      TextFlag("tls-cert", "FILE", o.client.tls_cert, "A certificate to show the server"),
      TextFlag("tls-key", "FILE", o.client.tls_key, "Its private key"),
      TextFlag("tls-peer-name", "NAME", o.client.tls_peer_name,
               "Over gRPC, the name in the workers' certificates (default their host)"),
      SwitchFlag("chat", o.is_chat, "Send each prompt as a user message"),
      SwitchFlag("respect-eos", o.respects_eos, "Let made-up prompts' answers end early"),
      ParsedFlag("temperature", "X", o.temperature, ParseZeroToTwo,
                 "0 is greedy (default 1, or 0 for your own prompts)"),
      SecondsFlag("timeout", o.timeout, "The limit on each request"),
      ChoiceFlag("workload", {std::begin(kWorkloadNames), std::end(kWorkloadNames)},
                 "Made-up traffic", [&o](int index) { o.workload = static_cast<Workload>(index); }),
      TextFlag("trace", "FILE", o.trace, "Replay an Azure (CSV) or a Mooncake (JSON Lines) trace"),
      TextFlag("prompts", "FILE", o.prompts,
               "Send your own prompts, from JSON Lines; without --seed, after three new words"),
      IntFlag("requests", o.num_requests, 1, 10'000'000,
              "In a run (default 100, or all of a file)"),
      IntFlag("prompt-tokens", o.num_prompt_tokens, 1, kMaxTokens,
              "The mean of a workload's prompts"),
      IntFlag("output-tokens", o.num_output_tokens, 1, kMaxTokens,
              "The mean of a workload's answers, or the limit for your prompts"),
      ParsedFlag("spread", "X", o.spread, ParseZeroToTwo,
                 "The deviation of the lengths' logarithms; 0 makes them equal (default 0.5)"),
      ParsedFlag("length-scale", "X", o.length_scale, ParsePositive,
                 "Multiplies made-up prompts' and answers' lengths"),
      IntFlag("max-prompt-tokens", o.max_prompt_tokens, 1, kMaxTokens,
              "Cuts longer made-up prompts"),
      IntFlag("seed", o.seed, 0, INT32_MAX,
              "Of lengths, arrivals, words and sampling (default: new words in each run)"),
      IntFlag("warm-up", o.num_warm_ups, 0, 10'000,
              "Short requests to send first, which are not counted"),
      ChoiceFlag("arrivals", {std::begin(kArrivalNames), std::end(kArrivalNames)},
                 "In an open loop; a trace has its own",
                 [&o](int index) { o.arrivals = static_cast<Arrivals>(index); }),
      ParsedFlag("rate", "X", o.rate, ParsePositive,
                 "Requests a second, or where a sweep starts (default 1, or a trace's own)"),
      TextFlag("label", "TEXT", o.label, "Names this server in reports (default --target)")};
}

}  // namespace

std::vector<Flag> LoadFlags(Command command, Options& o) {
  std::vector<Flag> flags;
  if (command != Command::kCompare) flags = TrafficFlags(o);
  if (command == Command::kRun) {
    flags.insert(
        flags.end(),
        {ParsedFlag("time-scale", "X", o.time_scale, ParsePositive, "Multiplies a trace's times"),
         IntFlag("concurrency", o.concurrency, 1, 100'000, "A closed loop of so many users"),
         TextFlag("verify", "FILE", o.verify, "Check each answer against this earlier --json")});
  }
  if (command == Command::kSweep) {
    flags.insert(
        flags.end(),
        {ParsedFlag("rates", "X,...", o.rates, ListOf(ParsePositive),
                    "Run these, instead of searching"),
         ParsedFlag("precision", "X", o.precision, ParsePositive,
                    "Search until a passing and a failing rate are this close (default 0.1)"),
         IntFlag("max-runs", o.max_runs, 1, 1000, "In a search")});
  }
  std::ranges::move(ReportFlags(o), std::back_inserter(flags));
  if (command != Command::kPlan) return flags;

  // These only shape the requests that a run sends, or its report.
  constexpr std::string_view kRunsOnly[] = {
      "model-name", "chat", "respect-eos", "temperature", "warm-up", "label", "csv", "html", "svg"};
  std::erase_if(flags,
                [&](const Flag& flag) { return std::ranges::count(kRunsOnly, flag.name) > 0; });
  flags.insert(flags.end(),
               {TextFlag("prefill", "HOST:PORT", o.prefill,
                         "A prefill worker to measure (default the target's first, if it has any)"),
                TextFlag("worker-key-file", "FILE", o.worker_key_file,
                         "A file that holds a key of that worker's"),
                ParsedFlag("fleets", "PREFILL:DECODE,...", o.fleets, ListOf(ParseFleet),
                           "Also predict the goodput of these numbers of workers")});
  return flags;
}

absl::StatusOr<ClientOptions> ClientOptionsOf(const Options& options) {
  ClientOptions client = options.client;
  if (options.api_key_file.empty()) return client;
  KVRELAY_ASSIGN_OR_RETURN(client.api_key, ReadTextFile(options.api_key_file));
  absl::StripAsciiWhitespace(&client.api_key);
  return client;
}

std::vector<Limits> LimitsOf(const Options& options) {
  return options.limits.empty() ? std::vector<Limits>{{"2000:100", 2000, 100}} : options.limits;
}

absl::Status CheckOptions(Command command, const Options& o) {
  const bool has_trace = !o.trace.empty(), has_prompts = !o.prompts.empty();
  const std::pair<bool, const char*> conflicts[] = {
      {o.workload.has_value() + has_trace + has_prompts > 1,
       "give one of --workload, --trace and --prompts"},
      {o.concurrency > 0 && (o.rate > 0 || o.arrivals || o.time_scale > 0),
       "--concurrency takes no --rate, --arrivals or --time-scale"},
      {o.time_scale > 0 && (!has_trace || o.rate > 0 || o.arrivals),
       "--time-scale needs --trace, and takes no --rate or --arrivals"},
      {has_trace && o.num_prompt_tokens + o.num_output_tokens > 0,
       "a trace has its own lengths; change them with --length-scale"},
      {has_prompts && (o.num_prompt_tokens + o.max_prompt_tokens > 0 || o.length_scale != 1),
       "your own prompts are sent as they are, so their lengths cannot be set"},
      {IsUrl(o.target) && !o.target.starts_with("http://") && !o.target.starts_with("https://"),
       "a --target is HOST:PORT, or a URL with http:// or https://"},
      {command == Command::kPlan && (IsUrl(o.target) || o.target.find(',') != std::string::npos),
       "plan measures one decode worker over gRPC, so its --target is one HOST:PORT"},
      {command == Command::kPlan && o.rate == 0 && !has_trace,
       "plan needs the --rate that the fleet is to serve"},
      {!o.rates.empty() && o.rate > 0, "give --rate or --rates, not both"},
      {!o.api_key_file.empty() && !o.client.api_key.empty(),
       "give --api-key or --api-key-file, not both"},
      {IsUrl(o.target) && !o.client.tls_peer_name.empty(), "--tls-peer-name is for gRPC"},
      {!IsUrl(o.target) && !o.model.empty(), "--model-name is for a --target that is a URL"}};
  for (const auto& [holds, message] : conflicts) {
    if (holds) return InvalidArgument(message);
  }
  return absl::OkStatus();
}

}  // namespace kvrelay::load
