#include "bench/load/planner/worker_probe.h"

#include <absl/functional/function_ref.h>
#include <absl/strings/ascii.h>
#include <grpcpp/channel.h>

#include <algorithm>
#include <cmath>

#include "bench/load/driver.h"
#include "bench/load/summary.h"
#include "client/connection.h"
#include "common/base/file.h"
#include "common/base/random.h"
#include "common/base/status.h"
#include "common/net/convert.h"
#include "kvrelay/v1/prefill.grpc.pb.h"

namespace kvrelay::load {
namespace {

constexpr int kNumRepeats = 5;
constexpr int kShortPromptTokens = 4;  // Too few to go to a prefill worker.
constexpr int kNumBatchStreams = 16;
constexpr int kNumOutputTokens = 48;
// Longer prompts are extrapolated, so that probing stays brief.
constexpr double kMaxPromptSeconds = 2;

// Sends `num_requests` with new words, `concurrency` at a time.
absl::StatusOr<Summary> Send(Target& target, int num_requests, int concurrency,
                             int num_prompt_tokens, int num_output_tokens) {
  Plan plan{.concurrency = concurrency, .seed = RandomBits(), .temperature = 1};
  for (uint64_t id = 0; std::cmp_less(id, num_requests); ++id) {
    plan.requests.push_back(
        {.passages = {{id, num_prompt_tokens}}, .max_tokens = num_output_tokens});
  }
  Summary summary(Drive(plan, target, {}));
  if (summary.errors.empty()) return summary;
  return Error(absl::StatusCode::kUnavailable, "a request that measures the worker failed: ",
               summary.errors.begin()->second.example);
}

double MedianSeconds(const Distribution& millis) { return millis.Percentile(50) / 1e3; }

// The time that a worker takes for prompts of about `num_tokens`, and their true length.
struct PromptTime {
  double num_tokens = 0;
  double seconds = 0;
};

// Times prompts that grow to `max_tokens`, and fits the last two lengths.
absl::StatusOr<PromptSpeed> FitPromptSpeed(
    int max_tokens, absl::FunctionRef<absl::StatusOr<PromptTime>(int num_tokens)> time) {
  int num_tokens = std::clamp(max_tokens / 4, 1, 128);
  PromptTime shorter;
  KVRELAY_ASSIGN_OR_RETURN(PromptTime longer, time(num_tokens));
  do {
    shorter = longer;
    num_tokens = std::min(4 * num_tokens, max_tokens);
    KVRELAY_ASSIGN_OR_RETURN(longer, time(num_tokens));
  } while (2 * num_tokens <= max_tokens && 4 * longer.seconds < kMaxPromptSeconds);
  // A prompt's time for each token grows by half a pair with each token of its length.
  const double mean = std::max(longer.seconds, 1e-6) / longer.num_tokens;
  const double growth = (mean - shorter.seconds / shorter.num_tokens) /
                        std::max(1.0, longer.num_tokens - shorter.num_tokens);
  const double half_pair = std::clamp(growth, 0.0, 0.75 * mean / longer.num_tokens);
  return PromptSpeed{mean - half_pair * longer.num_tokens, 2 * half_pair};
}

// Asks for the KV of the last token alone, so that the worker computes a prompt but sends little.
absl::StatusOr<double> TimeHandoff(const std::shared_ptr<grpc::Channel>& channel,
                                   const Credentials& credentials, const Options& options,
                                   const v1::GetModelInfoResponse& model, int num_tokens) {
  v1::PrefillRequest request;
  v1::PrefillOpen& open = *request.mutable_open();
  open.set_protocol_version(1);
  *open.mutable_fingerprint() = model.fingerprint();
  for (int i = 0; i < num_tokens; ++i)
    open.add_tokens(static_cast<int>(RandomBits() % model.vocab_size()));
  open.set_first_position(num_tokens - 1);
  grpc::ClientContext context;
  credentials.Present(context);
  context.set_deadline(std::chrono::system_clock::now() + options.timeout);
  const auto stream = v1::PrefillService::Stub(channel).Prefill(&context);
  stream->Write(request);
  v1::PrefillResponse response;
  double millis = 0;
  while (stream->Read(&response)) millis = response.end().compute_ms();
  KVRELAY_RETURN_IF_ERROR(FromGrpc(stream->Finish()));
  return millis / 1e3;
}

absl::StatusOr<PromptSpeed> ProbePrefillWorker(const std::string& name, const Options& options,
                                               const v1::GetModelInfoResponse& model,
                                               int max_tokens) {
  KVRELAY_ASSIGN_OR_RETURN(const Address address, ParseAddress(name));
  ClientOptions client = options.client;
  client.api_key.clear();
  if (!options.worker_key_file.empty()) {
    KVRELAY_ASSIGN_OR_RETURN(client.api_key, ReadTextFile(options.worker_key_file));
    absl::StripAsciiWhitespace(&client.api_key);
  }
  KVRELAY_ASSIGN_OR_RETURN(const Credentials credentials, CredentialsOf(client));
  const std::shared_ptr<grpc::Channel> channel = ConnectToWorker(address, credentials);
  return FitPromptSpeed(max_tokens, [&](int num_tokens) -> absl::StatusOr<PromptTime> {
    std::vector<double> seconds(kNumRepeats);
    for (double& each : seconds) {
      KVRELAY_ASSIGN_OR_RETURN(each, TimeHandoff(channel, credentials, options, model, num_tokens));
    }
    return PromptTime{1.0 * num_tokens, Distribution(seconds).Percentile(50)};
  });
}

double MeanPromptTokens(const Summary& summary) {
  return static_cast<double>(summary.num_prompt_tokens) / summary.num_succeeded;
}

// Fits the time of a step to one stream, to a batch, and to one stream with a long context.
absl::Status ProbeSteps(Target& target, int num_context_words, WorkerSpeeds& speeds) {
  KVRELAY_ASSIGN_OR_RETURN(const Summary one,
                           Send(target, kNumRepeats, 1, kShortPromptTokens, kNumOutputTokens));
  KVRELAY_ASSIGN_OR_RETURN(const Summary deep,
                           Send(target, 2, 1, num_context_words, kNumOutputTokens));
  KVRELAY_ASSIGN_OR_RETURN(const Summary batch, Send(target, 2 * kNumBatchStreams, kNumBatchStreams,
                                                     kShortPromptTokens, kNumOutputTokens));
  const double alone = MedianSeconds(one.gap_ms);
  speeds.seconds_per_context_token =
      std::max(0.0, MedianSeconds(deep.gap_ms) - alone) / MeanPromptTokens(deep);
  const double together = std::max(alone, MedianSeconds(batch.gap_ms));
  const double squared =
      (together * together - alone * alone) / (kNumBatchStreams * kNumBatchStreams - 1);
  speeds.seconds_per_stream = std::sqrt(squared);
  speeds.weights_seconds = std::sqrt(std::max(0.0, alone * alone - squared));
  speeds.request_seconds = std::max(0.0, MedianSeconds(one.first_token_ms) - alone);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Probe> ProbeWorkers(const Options& options, const Plan& plan, Target& target) {
  KVRELAY_ASSIGN_OR_RETURN(const ClientOptions client_options, ClientOptionsOf(options));
  KVRELAY_ASSIGN_OR_RETURN(const Client client, Client::Connect(options.target, client_options));
  KVRELAY_ASSIGN_OR_RETURN(const v1::GetModelInfoResponse model, client.GetModelInfo());
  KVRELAY_ASSIGN_OR_RETURN(const v1::GetCacheStatsResponse pool, client.GetCacheStats());
  Probe probe{{.num_layers = model.num_layers(),
               .num_pool_tokens = int64_t{pool.total_pages()} * pool.page_size(),
               .token_bytes = pool.page_bytes() / pool.page_size()}};
  WorkerSpeeds& speeds = probe.speeds;

  int max_tokens = 512;
  for (const PlannedRequest& request : plan.requests) {
    max_tokens = std::max(max_tokens, CountPromptTokens(request));
  }
  // A small vocabulary may need several tokens for a word.
  constexpr int kSampleWords = 16;
  KVRELAY_ASSIGN_OR_RETURN(const Summary sample, Send(target, kNumRepeats, 1, kSampleWords, 1));
  const auto words_for = [&](int num_tokens) {
    return std::max(1, static_cast<int>(num_tokens * kSampleWords / MeanPromptTokens(sample)));
  };
  max_tokens = std::min(max_tokens, (model.max_context() - kNumOutputTokens) * 3 / 4);
  KVRELAY_RETURN_IF_ERROR(ProbeSteps(target, words_for(std::min(max_tokens, 1024)), speeds));

  const bool has_own = model.prefill_workers_size() > 0;
  const std::string prefill =
      options.prefill.empty() && has_own ? model.prefill_workers(0) : options.prefill;
  if (!prefill.empty()) {
    const absl::StatusOr<PromptSpeed> speed =
        ProbePrefillWorker(prefill, options, model, max_tokens);
    KVRELAY_RETURN_IF_ERROR(
        Annotate(speed.status(), Cat("cannot measure prefill worker ", prefill, " (--prefill)")));
    speeds.decode = speeds.prefill = *speed;
  }
  if (has_own) {
    probe.assumption =
        "The decode worker hands its prompts off, so it was taken to compute them as fast as the "
        "prefill worker.";
    return probe;
  }
  const auto time = [&](int num_tokens) -> absl::StatusOr<PromptTime> {
    KVRELAY_ASSIGN_OR_RETURN(const Summary run,
                             Send(target, kNumRepeats, 1, words_for(num_tokens), 1));
    return PromptTime{MeanPromptTokens(run),
                      MedianSeconds(run.first_token_ms) - speeds.request_seconds};
  };
  KVRELAY_ASSIGN_OR_RETURN(speeds.decode, FitPromptSpeed(max_tokens, time));
  if (prefill.empty()) {
    speeds.prefill = speeds.decode;
    probe.assumption =
        "Without --prefill, a prefill worker was taken to be as fast as this worker.";
  }
  return probe;
}

}  // namespace kvrelay::load
