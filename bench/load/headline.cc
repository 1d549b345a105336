#include "bench/load/headline.h"

#include <absl/strings/str_split.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "bench/load/summary.h"
#include "bench/load/tables.h"
#include "common/base/file.h"
#include "common/base/resource_limits.h"
#include "common/base/status.h"

namespace kvrelay::load {
namespace {

using Interval = std::pair<double, double>;

double LengthOfUnion(std::vector<Interval> intervals) {
  std::ranges::sort(intervals);
  double length = 0, covered = 0;
  for (const auto& [start, end] : intervals) {
    length += std::max(0.0, end - std::max(start, covered));
    covered = std::max(covered, end);
  }
  return length;
}

std::string WholePercent(double share) { return Cat(std::lround(100 * share), "%"); }

std::string ResultOf(const Series& series, const Limits& limits) {
  if (!series.is_sweep) {
    return Cat(WholePercent(Attainment(series.runs.front(), limits)), " of the requests met ",
               Describe(limits));
  }
  const Goodput goodput = GoodputOf(series.runs, limits);
  if (goodput.rate == 0) return Cat("no rate met ", Describe(limits));
  return Cat(goodput.failing == 0 ? "at least " : "", Figure(goodput.rate),
             " requests a second within ", Describe(limits));
}

}  // namespace

BusyShares BusySharesOf(const Run& run) {
  std::vector<Interval> waits, streams;
  for (const Record& record : run.records) {
    if (!record.first_token_ms) continue;
    const double first_token = record.start_s + *record.first_token_ms / 1e3;
    waits.emplace_back(record.start_s, first_token);
    streams.emplace_back(first_token, record.start_s + record.total_ms / 1e3);
  }
  const Summary summary(run);
  return {summary.PerSecond(LengthOfUnion(waits)), summary.PerSecond(LengthOfUnion(streams))};
}

std::vector<std::string> HeadlinesOf(std::span<const Series> report) {
  std::vector<std::string> lines;
  for (const Series& series : report) {
    for (const Limits& limits : series.limits)
      lines.push_back(Cat(series.label, ": ", ResultOf(series, limits), "."));
    const BusyShares busy = BusySharesOf(ChosenRun(series));
    const ServerDescription& server = series.server;
    lines.push_back(Cat(server.model.empty() ? "" : Cat(server.model, " on ", server.machine, ". "),
                        busy.prefill > busy.decode ? "Prefill" : "Decode",
                        " was the busiest role: prompts were under way for ",
                        WholePercent(busy.prefill), " of the run, and streams for ",
                        WholePercent(busy.decode), "."));
  }
  return lines;
}

std::string DescribeMachine(const std::string& target) {
  const size_t scheme = target.find("://");
  const std::string host = target.substr(scheme == std::string::npos ? 0 : scheme + 3);
  if (!host.starts_with("127.") && !host.starts_with("localhost:") && !host.starts_with("[::1]"))
    return target;
  std::string processor = "this machine";
  const std::string processors = ReadFile("/proc/cpuinfo").value_or("");
  for (const absl::string_view line : absl::StrSplit(processors, '\n')) {
    if (line.find("model name") == 0) processor = Cat(line.substr(line.find(": ") + 2));
  }
  return Cat(processor, " with ", DetectResourceLimits().num_cpus, " CPUs");
}

}  // namespace kvrelay::load
