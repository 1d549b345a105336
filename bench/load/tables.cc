#include "bench/load/tables.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_format.h>

#include <algorithm>
#include <cmath>

#include "bench/load/headline.h"
#include "bench/load/summary.h"
#include "common/base/status.h"
#include "common/base/units.h"
#include "common/base/utf8.h"

namespace kvrelay::load {
namespace {

using Row = std::vector<std::string>;

constexpr double kNoticeableLagMillis = 10;
// A run must last this many times the limit on the first token for a rate that is 20% too high to
// fail.
constexpr double kMinRunInLimits = 5;

std::string Percent(double share) {
  return std::isfinite(share) ? absl::StrFormat("%.1f%%", 100 * share) : "-";
}

std::string DescribeLoad(const Run& run) {
  return run.concurrency > 0 ? Cat(run.concurrency, " users") : Cat(Figure(run.rate), "/s");
}

std::string DescribeGoodput(const Goodput& goodput) {
  if (goodput.rate == 0) return Cat("none (", Figure(goodput.failing), " fails)");
  return goodput.failing == 0 ? Cat("at least ", Figure(goodput.rate))
                              : Cat(Figure(goodput.rate), " (", Figure(goodput.failing), " fails)");
}

// This table has a column for each series.
Table Overview(std::span<const Series> report) {
  Table table{std::ranges::any_of(report, &Series::is_sweep)
                  ? "Overview (of a sweep, the run at its first goodput)"
                  : "Overview"};
  for (size_t column = 0; column < report.size(); ++column) {
    const Series& series = report[column];
    const Run& run = ChosenRun(series);
    const Summary summary(run);
    const auto set = [&](const std::string& name, std::string value) {
      auto row = std::ranges::find(table.rows, name, [](const Row& each) { return each.front(); });
      if (row == table.rows.end()) row = table.rows.insert(row, Row(report.size() + 1, "-"));
      row->front() = name;
      (*row)[column + 1] = std::move(value);
    };
    const auto per_second = [&](int64_t count) {
      return Figure(summary.PerSecond(static_cast<double>(count)));
    };
    const auto of_prompts = [&](int64_t count) {
      return Percent(static_cast<double>(count) / static_cast<double>(summary.num_prompt_tokens));
    };
    set("", series.label);
    set("Load", DescribeLoad(run));
    set("Succeeded", Cat(summary.num_succeeded, " of ", run.records.size()));
    set("Seconds", Figure(summary.duration_s));
    set("Most open at once", Cat(summary.max_open));
    set("Requests/s", per_second(summary.num_succeeded));
    set("Prompt tokens/s", per_second(summary.num_prompt_tokens));
    set("Output tokens/s", per_second(summary.num_output_tokens));
    set("Output from accepted drafts", Percent(summary.AcceptedDraftShare()));
    set("Prompt tokens cached", of_prompts(summary.num_cached_tokens));
    if (!summary.queue_ms.sorted().empty()) {
      set("Prompt tokens remote", of_prompts(summary.num_remote_tokens));
      set("KV received", FormatBytes(summary.kv_bytes));
      set("Fallbacks", Cat(summary.num_fallbacks));
    }
    for (const Limits& limits : series.limits) {
      set(Cat("Within ", Describe(limits)),
          Cat(Percent(Attainment(run, limits)), ", ", per_second(CountWithin(run, limits)), "/s"));
    }
    for (const auto& [kind, error] : summary.errors) set(Cat("Failed: ", kind), Cat(error.count));
  }
  return table;
}

Table Times(std::span<const Series> report) {
  Table table{"Milliseconds", {{"", "mean", "p50", "p90", "p99", "max"}}};
  std::vector<Summary> summaries;
  for (const Series& series : report) summaries.emplace_back(ChosenRun(series));
  for (const auto& measures : {std::span(kLatencies), std::span(kOtherTimes)}) {
    for (const Measure& measure : measures) {
      for (size_t i = 0; i < report.size(); ++i) {
        const Distribution& values = summaries[i].*measure.values;
        if (values.sorted().empty()) continue;
        Row& row = table.rows.emplace_back(
            Row{report.size() > 1 ? Cat(measure.title, ", ", report[i].label) : measure.title,
                Figure(values.Mean())});
        for (const double percent : {50, 90, 99, 100})
          row.push_back(Figure(values.Percentile(percent)));
      }
    }
  }
  return table;
}

Table Rates(const Series& series) {
  Table table{
      Cat("Sweep of ", series.label),
      {{"Rate", "done/s", "failed", "first token p90", "per token p90", "gap p99", "from drafts"}}};
  for (const Limits& limits : series.limits) table.rows.front().push_back(limits.name);
  for (const Run& run : series.runs) {
    const Summary summary(run);
    Row& row = table.rows.emplace_back(Row{
        DescribeLoad(run), Figure(summary.PerSecond(summary.num_succeeded)),
        Cat(std::ssize(run.records) - summary.num_succeeded),
        Figure(summary.first_token_ms.Percentile(90)), Figure(summary.per_token_ms.Percentile(90)),
        Figure(summary.gap_ms.Percentile(99)), Percent(summary.AcceptedDraftShare())});
    for (const Limits& limits : series.limits) row.push_back(Percent(Attainment(run, limits)));
  }
  return table;
}

Table Goodputs(std::span<const Series> report) {
  Table table{"Goodput: the highest rate at which 90% meet the limits", {{"Requests/s"}}};
  for (const Limits& limits : report.front().limits) table.rows.push_back({Describe(limits)});
  for (const Series& series : report) {
    if (!series.is_sweep) continue;
    table.rows.front().push_back(series.label);
    for (size_t i = 0; i < series.limits.size(); ++i)
      table.rows[i + 1].push_back(DescribeGoodput(GoodputOf(series.runs, series.limits[i])));
  }
  return table;
}

// Removes control characters, so that text from a server or a file cannot control the terminal.
std::string Printable(std::string text) {
  std::ranges::replace_if(text, absl::ascii_iscntrl, ' ');
  return text;
}

}  // namespace

std::string Figure(double value) {
  if (!std::isfinite(value)) return "-";
  return absl::StrFormat("%.*f",
                         value >= 99.95 || value == 0 ? 0
                         : value >= 9.995             ? 1
                         : value >= 0.1               ? 2
                                                      : 3,
                         value);
}

std::string Describe(const Limits& limits) {
  const std::string numbers = Cat(limits.first_token_ms, " ms, ", limits.per_token_ms, " ms");
  return limits.name.find(':') != std::string::npos ? numbers
                                                    : Cat(limits.name, " (", numbers, ")");
}

const Run& ChosenRun(const Series& series) {
  const auto found = std::ranges::find(
      series.runs, GoodputOf(series.runs, series.limits.front()).rate, &Run::rate);
  return found == series.runs.end() ? series.runs.front() : *found;
}

std::vector<Table> TablesOf(std::span<const Series> report) {
  std::vector<Table> tables = {Overview(report), Times(report)};
  for (const Series& series : report) {
    if (series.is_sweep) tables.push_back(Rates(series));
  }
  if (std::ranges::any_of(report, &Series::is_sweep))
    tables.insert(tables.begin(), Goodputs(report));
  return tables;
}

std::vector<std::string> NotesOf(std::span<const Series> report) {
  std::vector<std::string> notes;
  for (const Series& series : report) {
    notes.push_back(Cat(series.label, ": ", series.workload, ", at ", series.target));
    if (series.workload != report.front().workload)
      notes.push_back(Cat(series.label, " had another workload than ", report.front().label));
    std::map<std::string, ErrorCount> errors;
    for (const Run& run : series.runs) {
      Summary summary(run);
      errors.merge(summary.errors);
      const double lag = summary.lag_ms.Percentile(99), cpu_share = summary.PerSecond(run.cpu_s);
      if (lag < std::max(kNoticeableLagMillis, summary.first_token_ms.Percentile(50) / 20) &&
          cpu_share < 0.8)
        continue;
      notes.push_back(Cat("At ", DescribeLoad(run), " the harness did not keep up: it used ",
                          Percent(cpu_share), " of a core, and one request in 100 was ",
                          Figure(lag), " ms late. The times include that."));
    }
    for (const Limits& limits : series.limits) {
      const double rate = series.is_sweep ? GoodputOf(series.runs, limits).rate : 0;
      const double seconds = static_cast<double>(series.runs.front().records.size()) / rate;
      if (rate == 0 || 1e3 * seconds >= kMinRunInLimits * limits.first_token_ms) continue;
      notes.push_back(Cat(series.label, " may not keep up its goodput within ", Describe(limits),
                          ": that run's requests came within ", Figure(seconds),
                          " s, so a growing queue could hide in the limit. Raise --requests."));
    }
    for (const auto& [kind, error] : errors) notes.push_back(Cat(kind, ": ", error.example));
  }
  return notes;
}

std::string AsText(std::span<const Series> report) {
  return LayOut(HeadlinesOf(report), TablesOf(report), NotesOf(report));
}

std::string LayOut(std::span<const std::string> headlines, std::span<const Table> tables,
                   std::span<const std::string> notes) {
  std::string text;
  for (const std::string& line : headlines) text += Printable(line) + "\n";
  text += "\n";
  for (const Table& table : tables) {
    std::vector<size_t> widths(table.rows.front().size());
    for (const Row& row : table.rows) {
      for (size_t i = 0; i < row.size(); ++i)
        widths[i] = std::max(widths[i], CountCharacters(row[i]));
    }
    text += Printable(table.title) + "\n";
    for (const Row& row : table.rows) {
      for (size_t i = 0; i < row.size(); ++i) {
        const std::string padding(widths[i] - CountCharacters(row[i]), ' '),
            cell = Printable(row[i]);
        text += i == 0 ? Cat("  ", cell, padding) : Cat("  ", padding, cell);
      }
      text += "\n";
    }
    text += "\n";
  }
  for (const std::string& note : notes) text += Printable(note) + "\n";
  return text;
}

}  // namespace kvrelay::load
