// kvrelay-session-bench: what forks, imports and turns of a session cost, beside computing it.
#include <absl/strings/str_format.h>

#include <iostream>

#include "bench/median.h"
#include "bench/program.h"
#include "bench/workers.h"
#include "common/base/json.h"
#include "common/base/random.h"
#include "common/base/status.h"
#include "common/worker/fetch_model.h"

namespace kvrelay {
namespace {

struct BenchOptions {
  WorkerOptions worker;
  std::vector<std::string> worker_arguments;
  int num_tokens = 8000;
  int num_repeats = 5;
  bool json = false;
};

constexpr int kChatTurns = 10;

std::vector<Flag> BenchFlags(BenchOptions& o) {
  std::vector<Flag> flags = PassedOnFlags(o.worker, o.worker_arguments);
  flags.insert(flags.end(),
               {IntFlag("prompt", o.num_tokens, 1, 1 << 24, "Tokens in the session"),
                IntFlag("repeat", o.num_repeats, 1, 1000, "Runs to take the median of"),
                SwitchFlag("json", o.json, "Print one JSON object")});
  return flags;
}

// Runs `work` repeatedly, and returns its median time in seconds.
absl::StatusOr<double> Time(int num_repeats, absl::FunctionRef<absl::Status()> work) {
  std::vector<double> seconds;
  for (int i = 0; i < num_repeats; ++i) {
    const TimePoint start = Clock::now();
    KVRELAY_RETURN_IF_ERROR(work());
    seconds.push_back(ToSeconds(Clock::now() - start));
  }
  return Median(std::move(seconds));
}

template <typename Request>
Request RequestFor(const v1::Session& session) {
  Request request;
  request.set_session_id(session.id());
  return request;
}

absl::Status MeasureFiles(const BenchOptions& options, const Client& client,
                          const v1::Session& session, Json& result) {
  const std::filesystem::path file =
      std::filesystem::temp_directory_path() / Cat("kvrelay-", RandomId());
  v1::ExportSessionsRequest request;
  request.add_session_ids(session.id());
  KVRELAY_ASSIGN_OR_RETURN(result["export_s"], Time(options.num_repeats, [&] {
                             return client.ExportSessions(request, file);
                           }));
  std::error_code error;
  result["file_bytes"] = std::filesystem::file_size(file, error);
  const absl::StatusOr<double> seconds =
      Time(options.num_repeats, [&] { return client.ImportSessions(file, {}).status(); });
  std::filesystem::remove(file, error);
  KVRELAY_ASSIGN_OR_RETURN(result["import_s"], seconds);
  return absl::OkStatus();
}

absl::Status MeasureLongSession(const BenchOptions& options, const Client& client, Json& result) {
  KVRELAY_ASSIGN_OR_RETURN(const v1::GetModelInfoResponse model, client.GetModelInfo());
  KVRELAY_ASSIGN_OR_RETURN(const v1::CreateSessionResponse created, client.CreateSession({}));
  auto append = RequestFor<v1::AppendToSessionRequest>(created.session());
  for (const Token token : RandomTokens(options.num_tokens, model.vocab_size())) {
    append.mutable_token_ids()->add_ids(token);
  }
  KVRELAY_ASSIGN_OR_RETURN(result["prefill_s"],
                           Time(1, [&] { return client.AppendToSession(append).status(); }));

  KVRELAY_ASSIGN_OR_RETURN(const v1::GetCacheStatsResponse before, client.GetCacheStats());
  const auto fork = RequestFor<v1::ForkSessionRequest>(created.session());
  KVRELAY_ASSIGN_OR_RETURN(result["fork_s"], Time(options.num_repeats, [&] {
                             return client.ForkSession(fork).status();
                           }));
  KVRELAY_ASSIGN_OR_RETURN(const v1::GetCacheStatsResponse after, client.GetCacheStats());
  result["fork_pages"] = after.in_use_pages() - before.in_use_pages();
  return MeasureFiles(options, client, created.session(), result);
}

absl::Status MeasureChat(const Client& client, Json& result) {
  KVRELAY_ASSIGN_OR_RETURN(const v1::CreateSessionResponse created, client.CreateSession({}));
  auto request = RequestFor<v1::GenerateRequest>(created.session());
  request.mutable_sampling()->set_temperature(0);
  request.mutable_stopping()->set_max_tokens(48);
  v1::ChatMessage& question = *request.mutable_chat()->add_messages();
  question.set_role("user");
  for (int turn = 1, num_held = 0; turn <= kChatTurns; ++turn) {
    question.set_content(Cat("Tell me one fact about the number ", turn, "."));
    KVRELAY_ASSIGN_OR_RETURN(const v1::GenerateResponse response, client.Generate(request));
    const v1::Usage& usage = response.usage();
    result["last_turn_history_tokens"] = num_held;
    result["last_turn_new_tokens"] = usage.prompt_tokens() - num_held;
    result["last_turn_computed_tokens"] = usage.prompt_tokens() - usage.cached_tokens();
    num_held = usage.prompt_tokens() + usage.completion_tokens();
  }
  return absl::OkStatus();
}

void PrintTable(const BenchOptions& options, const Json& result) {
  absl::PrintF("%s with --threads %d: a session of %d tokens, median of %d\n", options.worker.model,
               options.worker.num_threads, options.num_tokens, options.num_repeats);
  for (const std::string name : {"prefill", "fork", "export", "import"}) {
    const double seconds = result[name + "_s"];
    absl::PrintF("  %-8s %10.1f ms, %8.4f%% of the prefill\n", name, 1e3 * seconds,
                 100 * seconds / result["prefill_s"].get<double>());
  }
  const auto count = [&](const char* key) { return result[key].get<int64_t>(); };
  absl::PrintF("  the forks took %d pages, and the file has %d bytes\n", count("fork_pages"),
               count("file_bytes"));
  absl::PrintF("  turn %d of a chat: %d tokens of history, %d new, %d computed\n", kChatTurns,
               count("last_turn_history_tokens"), count("last_turn_new_tokens"),
               count("last_turn_computed_tokens"));
}

// A worker that stops with sessions in memory reports them as lost.
absl::Status DeleteSessions(const Client& client) {
  KVRELAY_ASSIGN_OR_RETURN(const v1::ListSessionsResponse list, client.ListSessions({}));
  for (const v1::Session& session : list.sessions()) {
    KVRELAY_RETURN_IF_ERROR(
        client.DeleteSession(RequestFor<v1::DeleteSessionRequest>(session)).status());
  }
  return absl::OkStatus();
}

absl::Status Bench(const BenchOptions& options) {
  KVRELAY_RETURN_IF_ERROR(FetchModel(options.worker.model).status());
  Workers workers(options.worker_arguments);
  KVRELAY_ASSIGN_OR_RETURN(const Address prefill, workers.StartPrefill());
  KVRELAY_ASSIGN_OR_RETURN(const Client client, workers.StartDecode(prefill, std::nullopt));
  Json result;
  KVRELAY_RETURN_IF_ERROR(MeasureChat(client, result));
  KVRELAY_RETURN_IF_ERROR(MeasureLongSession(options, client, result));
  KVRELAY_RETURN_IF_ERROR(DeleteSessions(client));
  if (options.json) {
    std::cout << result << '\n';
  } else {
    PrintTable(options, result);
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace kvrelay

int main(int argc, char** argv) {
  kvrelay::BenchOptions options;
  return kvrelay::RunProgram(argc, argv, "kvrelay-session-bench",
                             "Measures sessions on a pair of workers that it runs on loopback.",
                             BenchFlags(options), [&] { return kvrelay::Bench(options); });
}
