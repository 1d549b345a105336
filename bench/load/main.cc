// kvrelay-load: drives a server with traffic, and reports what its users would have seen.
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <fstream>
#include <iostream>

#include "bench/load/driver.h"
#include "bench/load/html_report.h"
#include "bench/load/planner/plan_command.h"
#include "bench/load/report_files.h"
#include "bench/load/summary.h"
#include "bench/load/sweep.h"
#include "bench/load/tables.h"
#include "bench/load/workload.h"
#include "common/base/random.h"
#include "common/base/resource_limits.h"
#include "common/base/status.h"
#include "common/base/stop_signals.h"
#include "common/flags/command_line.h"

namespace kvrelay::load {
namespace {

constexpr char kDescription[] =
    "Drives kvrelay over gRPC, or any OpenAI-compatible server over HTTP.\n"
    "  kvrelay-load [run] ...           one run, at a rate or a concurrency\n"
    "  kvrelay-load sweep ...           finds the highest rate that meets the limits\n"
    "  kvrelay-load compare FILE... ... sets the --json of earlier ones side by side\n"
    "  kvrelay-load plan ...            predicts how many workers of each role a rate needs";

StopSignals stop_signals;
std::atomic<bool> is_interrupted = false;

// The first request to stop ends the run with a report, and a second one ends the process.
void Interrupt(int number) {
  is_interrupted = true;
  stop_signals.Note();
  if (stop_signals.is_repeated()) _exit(128 + number);
}

struct Output {
  const std::string& path;
  std::string (*render)(std::span<const Series>);
};

std::vector<Output> OutputsOf(const Options& o) {
  return {{o.json, AsJson}, {o.csv, AsCsv}, {o.html, AsHtml}, {o.svg, AsSvg}};
}

absl::Status Write(const std::string& path, const std::string& text, std::ios::openmode mode) {
  if (path.empty()) return absl::OkStatus();
  std::ofstream file;
  if (path != "-") file.open(path, mode);
  if ((path == "-" ? std::cout : file) << text << std::flush) return absl::OkStatus();
  return InvalidArgument("cannot write ", path, ": ", std::strerror(errno));
}

absl::Status Publish(const Options& options, std::span<const Series> report) {
  const std::vector<Output> outputs = OutputsOf(options);
  const bool is_piped =
      std::ranges::any_of(outputs, [](const Output& output) { return output.path == "-"; });
  (is_piped ? std::cerr : std::cout) << AsText(report);
  absl::Status status;
  for (const Output& output : outputs) {
    if (!output.path.empty())
      status.Update(Write(output.path, output.render(report), std::ios::trunc));
  }
  return status;
}

// Sends the warm-up requests. Their words are new each time, so that they fill no prefix cache.
absl::Status WarmUp(const Options& options, const Plan& plan, Target& target) {
  const Plan warm_up{
      std::vector<PlannedRequest>(options.num_warm_ups, {.passages = {{0, 8}}, .max_tokens = 2}),
      /*concurrency=*/1, /*rate=*/0, plan.ignores_eos, RandomBits()};
  const bool is_chat = options.is_chat || !plan.requests.front().messages.empty();
  for (const Record& record : Drive(warm_up, target, {is_chat, false, &is_interrupted}).records) {
    if (record.error_kind.empty()) continue;
    return Error(absl::StatusCode::kUnavailable, "a warm-up request failed (", record.error_kind,
                 "): ", record.error);
  }
  return absl::OkStatus();
}

// Reads the report of --verify. Without --seed, the plan takes on that report's seed.
absl::StatusOr<std::optional<Run>> ReadReference(const Options& options, Plan& plan) {
  if (options.verify.empty()) return std::nullopt;
  KVRELAY_ASSIGN_OR_RETURN(std::vector<Series> report, ReadReport(options.verify));
  Run& run = report.front().runs.front();
  if (options.seed < 0) plan.seed = run.word_seed;
  for (size_t i = 0; i < plan.requests.size(); ++i) {
    if (report.front().is_sweep || i >= run.records.size() ||
        run.records[i].prompt_digest != DigestOf(plan, i, options.is_chat)) {
      return InvalidArgument(
          "request ", i, " is not that of ", options.verify, " (", report.front().workload,
          "); --verify needs a run with the same workload, lengths, temperature and seed");
    }
    if (!run.records[i].error_kind.empty())
      return InvalidArgument("request ", i, " failed in ", options.verify,
                             ", so it has no answer to go by");
  }
  return std::move(run);
}

void Verify(const Run& reference, Run& run) {
  for (size_t i = 0; i < run.records.size(); ++i) {
    Record& record = run.records[i];
    if (!record.error_kind.empty() || record.answers == reference.records[i].answers) continue;
    record.error_kind = "wrong answer";
    record.error = Cat("that of request ", i, " differs from the reference's");
  }
}

void Sweep(const Options& options, const Plan& plan, Target& target, const DriverOptions& driving,
           Series& series) {
  while (const std::optional<double> rate = NextRate(series, options, plan.rate)) {
    Plan next = AtRate(plan, *rate);
    next.seed = RandomBits();  // Otherwise this run would find earlier runs' prompts in the cache.
    PrefixOwnPrompts(next);
    Run run = Drive(next, target, driving);
    if (is_interrupted) return;
    std::cerr << Figure(*rate) << " requests a second:";
    for (const Limits& limits : series.limits)
      std::cerr << ' ' << Figure(100 * Attainment(run, limits)) << '%';
    std::cerr << " within the limits\n";
    series.runs.insert(std::ranges::upper_bound(series.runs, *rate, {}, &Run::rate),
                       std::move(run));
  }
}

absl::Status Measure(Command command, const Options& options) {
  KVRELAY_ASSIGN_OR_RETURN(Plan plan, MakePlan(options));
  KVRELAY_ASSIGN_OR_RETURN(const std::optional<Run> reference, ReadReference(options, plan));
  KVRELAY_ASSIGN_OR_RETURN(const std::unique_ptr<Target> target, IsUrl(options.target)
                                                                     ? ConnectOverHttp(options)
                                                                     : ConnectOverGrpc(options));
  // A run may take hours, so the output files are checked before it.
  for (const Output& output : OutputsOf(options))
    KVRELAY_RETURN_IF_ERROR(Write(output.path, "", std::ios::app));
  for (const int number : {SIGINT, SIGTERM}) std::signal(number, Interrupt);
  KVRELAY_RETURN_IF_ERROR(WarmUp(options, plan, *target));

  Series series{options.label.empty() ? options.target : options.label, options.target,
                DescribeWorkload(options), command == Command::kSweep, LimitsOf(options)};
  series.server = target->description();
  const DriverOptions driving{options.is_chat, isatty(STDERR_FILENO) == 1, &is_interrupted};
  if (series.is_sweep) {
    Sweep(options, plan, *target, driving, series);
  } else if (Run run = Drive(plan, *target, driving); !run.records.empty()) {
    if (reference && !is_interrupted) Verify(*reference, run);
    series.runs.push_back(std::move(run));
  }
  if (!series.runs.empty()) KVRELAY_RETURN_IF_ERROR(Publish(options, {&series, 1}));
  if (is_interrupted) return absl::CancelledError("interrupted; only what had ended is reported");
  // A sweep overloads the server on purpose, so it fails only if its lightest run fails entirely.
  const Run& lightest = series.runs.front();
  const int64_t num_failed = std::ssize(lightest.records) - Summary(lightest).num_succeeded;
  if (num_failed == 0 || (series.is_sweep && num_failed < std::ssize(lightest.records)))
    return absl::OkStatus();
  return Error(absl::StatusCode::kAborted, num_failed, " of ", lightest.records.size(),
               " requests failed");
}

absl::Status Compare(std::span<char*> paths, const Options& options) {
  if (paths.empty())
    return InvalidArgument("name the files first: kvrelay-load compare A.json B.json");
  std::vector<Series> report;
  for (const char* path : paths) {
    KVRELAY_ASSIGN_OR_RETURN(std::vector<Series> more, ReadReport(path));
    for (Series& series : more) {
      if (std::ranges::count(report, series.label, &Series::label) > 0)
        series.label = Cat(series.label, " (", path, ")");
      report.push_back(std::move(series));
    }
  }
  const std::vector<Limits> limits =
      options.limits.empty() ? report.front().limits : options.limits;
  for (Series& series : report) series.limits = limits;
  return Publish(options, report);
}

absl::Status PrintFleetPlan(const Options& options) {
  KVRELAY_RETURN_IF_ERROR(Write(options.json, "", std::ios::app));
  KVRELAY_ASSIGN_OR_RETURN(const FleetReport report, PlanFleet(options));
  (options.json == "-" ? std::cerr : std::cout) << report.text;
  return Write(options.json, report.json, std::ios::trunc);
}

int Main(std::span<char*> words) {
  const std::string_view first = words.size() > 1 ? words[1] : "";
  const Command command = first == "sweep"     ? Command::kSweep
                          : first == "compare" ? Command::kCompare
                          : first == "plan"    ? Command::kPlan
                                               : Command::kRun;
  std::span<char*> rest = words.subspan(command != Command::kRun || first == "run" ? 2 : 1);
  const auto flags = command == Command::kCompare
                         ? std::ranges::find(rest, '-', [](const char* word) { return *word; })
                         : rest.begin();
  std::vector<char*> arguments = {words.front()};
  arguments.insert(arguments.end(), flags, rest.end());

  Options options;
  if (const auto exit_code = ParseFlags(std::ssize(arguments), arguments.data(), kDescription,
                                        LoadFlags(command, options)))
    return *exit_code;
  RaiseDescriptorLimit();
  std::signal(SIGPIPE, SIG_IGN);
  const absl::Status usage = CheckOptions(command, options);
  const absl::Status status = !usage.ok() ? usage
                              : command == Command::kCompare
                                  ? Compare({rest.begin(), flags}, options)
                              : command == Command::kPlan ? PrintFleetPlan(options)
                                                          : Measure(command, options);
  if (!status.ok()) std::cerr << "kvrelay-load: " << status.message() << '\n';
  return status.ok() ? 0 : usage.ok() ? 1 : kUsageExitCode;
}

}  // namespace
}  // namespace kvrelay::load

int main(int argc, char** argv) { return kvrelay::load::Main({argv, static_cast<size_t>(argc)}); }
