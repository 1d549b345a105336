// kvrelay-transfer-bench: the hand-off's speed, beside plain TCP and beside one worker alone.
#include <absl/strings/str_format.h>
#include <unistd.h>

#include <algorithm>
#include <ctime>
#include <iostream>
#include <map>

#include "bench/median.h"
#include "bench/page_fetcher.h"
#include "bench/program.h"
#include "bench/transfer_sockets.h"
#include "bench/workers.h"
#include "common/base/check.h"
#include "common/base/json.h"
#include "common/base/status.h"
#include "common/worker/fetch_model.h"
#include "decode_service/routing/remote_prefill.h"

namespace kvrelay {
namespace {

struct BenchOptions {
  WorkerOptions worker;
  std::vector<std::string> worker_arguments;  // the flags behind `worker`, as they were given
  std::optional<DType> wire_dtype;
  int num_prompt_tokens = 2048;
  int num_mebibytes = 1024;
  int num_repeats = 5;
  bool wants_pages = true;
  bool wants_first_token = true;
  bool json = false;
};

// Each figure's value in each round. Ratios are taken within a round.
using Samples = std::map<std::string, std::vector<double>>;

struct Row {
  const char* key;
  const char* label;
  double scale;
};

constexpr Row kRows[] = {
    {"tcp_bytes_per_s", "plain TCP, GB/s", 1e-9},
    {"tcp_cpu_s_per_gib", "  CPU seconds for a GiB", 1},
    {"pages_bytes_per_s", "pages to pages, GB/s", 1e-9},
    {"pages_share_of_tcp", "  % of plain TCP", 100},
    {"pages_cpu_s_per_gib", "  CPU seconds for a GiB", 1},
    {"alone_first_token_ms", "first token alone, ms", 1},
    {"pair_first_token_ms", "through the pair, ms", 1},
    {"pair_over_alone", "  times alone", 1},
    {"throttled_first_token_ms", "through a slow link, ms", 1},
    {"throttled_over_alone", "  times alone", 1},
    {"link_bytes_per_s", "  the link, MB/s", 1e-6},
};

std::vector<Flag> BenchFlags(BenchOptions& o) {
  std::vector<Flag> flags = PassedOnFlags(o.worker, o.worker_arguments);
  const auto choose_part = [&o](int index) {
    o.wants_pages = index != 2;
    o.wants_first_token = index != 1;
  };
  flags.insert(
      flags.end(),
      {WireDTypeFlag(o.wire_dtype),
       ChoiceFlag("part", {"all", "pages", "first-token"}, "What to measure", choose_part),
       IntFlag("prompt", o.num_prompt_tokens, 2, 1 << 24, "Tokens in each prompt"),
       IntFlag("mebibytes", o.num_mebibytes, 1, 1 << 16, "MiB to move in each round of pages"),
       IntFlag("repeat", o.num_repeats, 1, 1000, "Rounds to take the median of"),
       SwitchFlag("json", o.json, "Print one JSON object")});
  return flags;
}

// What both parts run against.
struct Rig {
  Workers& workers;
  Address prefill;
  pid_t prefill_pid;
  Client alone;
  v1::GetModelInfoResponse model;
};

// Measures a transfer from the process `sender` to this one, from the meter's construction on.
class TransferMeter {
 public:
  explicit TransferMeter(pid_t sender) : sender_(sender) {}

  // Adds the samples of the transfer called `name`, and returns its bytes a second.
  double Record(const std::string& name, int64_t size_bytes, Samples& samples) const {
    const double rate = size_bytes / ToSeconds(Clock::now() - start_);
    samples[name + "_bytes_per_s"].push_back(rate);
    samples[name + "_cpu_s_per_gib"].push_back((CpuSeconds() - cpu_start_) * (1 << 30) /
                                               size_bytes);
    return rate;
  }

 private:
  // User and system time, of all threads of both processes.
  double CpuSeconds() const {
    double seconds = 0;
    for (const pid_t pid : {getpid(), sender_}) {
      clockid_t clock{};
      timespec time{};
      KVRELAY_CHECK(clock_getcpuclockid(pid, &clock) == 0 && clock_gettime(clock, &time) == 0);
      seconds += time.tv_sec + time.tv_nsec / 1e9;
    }
    return seconds;
  }

  const pid_t sender_;
  const double cpu_start_ = CpuSeconds();
  const TimePoint start_ = Clock::now();
};

absl::Status MeasurePages(const BenchOptions& options, const Rig& rig, const TcpSender& tcp,
                          Samples& samples) {
  KVRELAY_ASSIGN_OR_RETURN(const std::unique_ptr<PageFetcher> fetcher,
                           PageFetcher::Create(rig.prefill, rig.model, options.worker,
                                               options.wire_dtype, options.num_prompt_tokens));
  const int64_t size_bytes = int64_t{options.num_mebibytes} << 20;
  for (int round = 0; round < options.num_repeats; ++round) {
    const TransferMeter tcp_meter(tcp.pid());
    KVRELAY_RETURN_IF_ERROR(tcp.Fetch(size_bytes));
    const double tcp_rate = tcp_meter.Record("tcp", size_bytes, samples);
    const TransferMeter pages_meter(rig.prefill_pid);
    KVRELAY_ASSIGN_OR_RETURN(const int64_t num_moved, fetcher->Fetch(size_bytes));
    const double pages_rate = pages_meter.Record("pages", num_moved, samples);
    samples["pages_share_of_tcp"].push_back(pages_rate / tcp_rate);
  }
  return absl::OkStatus();
}

absl::Status MeasureFirstToken(const BenchOptions& options, const Rig& rig, Samples& samples) {
  ThrottledLink link(rig.prefill.port);
  KVRELAY_ASSIGN_OR_RETURN(const Client near,
                           rig.workers.StartDecode(rig.prefill, options.wire_dtype));
  KVRELAY_ASSIGN_OR_RETURN(const Client far,
                           rig.workers.StartDecode(link.address(), options.wire_dtype));
  int64_t kv_bytes = 0;
  const auto millis = [&](const Client& client, bool is_remote) -> absl::StatusOr<double> {
    KVRELAY_ASSIGN_OR_RETURN(
        const v1::GenerateResponse response,
        FirstToken(client, options.num_prompt_tokens, rig.model.vocab_size(), is_remote));
    kv_bytes = response.usage().kv_bytes_received();
    return response.timing().first_token_ms();
  };
  // Round 0 is a warm-up.
  for (int round = 0; round <= options.num_repeats; ++round) {
    KVRELAY_ASSIGN_OR_RETURN(const double alone, millis(rig.alone, /*is_remote=*/false));
    KVRELAY_ASSIGN_OR_RETURN(const double pair, millis(near, /*is_remote=*/true));
    const double link_rate = kv_bytes / (alone / 1e3);
    link.set_bytes_per_s(link_rate);
    KVRELAY_ASSIGN_OR_RETURN(const double throttled, millis(far, /*is_remote=*/true));
    if (round == 0) continue;
    samples["alone_first_token_ms"].push_back(alone);
    samples["pair_first_token_ms"].push_back(pair);
    samples["pair_over_alone"].push_back(pair / alone);
    samples["throttled_first_token_ms"].push_back(throttled);
    samples["throttled_over_alone"].push_back(throttled / alone);
    samples["link_bytes_per_s"].push_back(link_rate);
  }
  return absl::OkStatus();
}

void Print(const BenchOptions& options, Samples samples) {
  Json result;
  std::string table = absl::StrFormat(
      "%s with --threads %d: %d tokens, median (least to most) of %d\n", options.worker.model,
      options.worker.num_threads, options.num_prompt_tokens, options.num_repeats);
  for (const auto& [key, label, scale] : kRows) {
    const std::vector<double>& values = samples[key];
    if (values.empty()) continue;
    result["rounds"][key] = values;
    const double median = Median(values);
    const auto [least, most] = std::ranges::minmax(values);
    result[key] = median;
    absl::StrAppendFormat(&table, "  %-24s %9.3f  (%.3f to %.3f)\n", label, scale * median,
                          scale * least, scale * most);
  }
  std::cout << (options.json ? result.dump() + "\n" : table);
}

absl::Status Bench(const BenchOptions& options) {
  if (options.wants_pages && options.num_prompt_tokens < options.worker.page_size) {
    return InvalidArgument("--prompt ", options.num_prompt_tokens, " does not fill a page of ",
                           options.worker.page_size, " tokens");
  }
  const TcpSender tcp;
  // A download is not held to the workers' time limit.
  KVRELAY_RETURN_IF_ERROR(FetchModel(options.worker.model).status());
  Workers workers(options.worker_arguments);
  KVRELAY_ASSIGN_OR_RETURN(const Address prefill, workers.StartPrefill());
  const pid_t prefill_pid = workers.newest_pid();
  KVRELAY_ASSIGN_OR_RETURN(const Client alone, workers.StartDecode(std::nullopt, std::nullopt));
  KVRELAY_ASSIGN_OR_RETURN(const v1::GetModelInfoResponse model, alone.GetModelInfo());
  if (options.num_prompt_tokens >= model.max_context()) {
    return InvalidArgument("--prompt ", options.num_prompt_tokens,
                           " leaves no room for a token within the limit of ", model.max_context());
  }

  const Rig rig{workers, prefill, prefill_pid, alone, model};
  Samples samples;
  if (options.wants_pages) KVRELAY_RETURN_IF_ERROR(MeasurePages(options, rig, tcp, samples));
  if (options.wants_first_token) KVRELAY_RETURN_IF_ERROR(MeasureFirstToken(options, rig, samples));
  Print(options, std::move(samples));
  return absl::OkStatus();
}

}  // namespace
}  // namespace kvrelay

int main(int argc, char** argv) {
  kvrelay::BenchOptions options;
  return kvrelay::RunProgram(
      argc, argv, "kvrelay-transfer-bench",
      "Measures the hand-off between worker processes that it runs on loopback.",
      BenchFlags(options), [&] { return kvrelay::Bench(options); });
}
