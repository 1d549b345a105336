#include "bench/load/html_report.h"

#include <algorithm>
#include <cmath>

#include "bench/load/chart.h"
#include "bench/load/headline.h"
#include "bench/load/summary.h"
#include "bench/load/tables.h"
#include "common/base/status.h"

namespace kvrelay::load {
namespace {

constexpr size_t kMaxTimelineRequests = 1000;

constexpr char kHead[] = R"(<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>kvrelay-load</title><style>
body { font: 14px/1.45 sans-serif; color: #1f2328; background: white; max-width: 1230px; margin: 2em auto; padding: 0 1em }
section { display: flex; flex-wrap: wrap; gap: 0 3em; align-items: start }
table { border-collapse: collapse; margin-bottom: 1.5em; font-variant-numeric: tabular-nums }
caption { text-align: left; font-weight: bold; padding: .4em 0 }
th, td { padding: .15em .7em; text-align: right; border-bottom: 1px solid #e1e4e8 }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
svg { max-width: 100%; height: auto } li { overflow-wrap: anywhere }
</style></head><body><h1>kvrelay-load</h1>
)";

std::string TableHtml(const Table& table) {
  std::string html = Cat("<table><caption>", Escape(table.title), "</caption>\n");
  for (const auto& row : table.rows) {
    const char* const tag = &row == &table.rows.front() ? "th" : "td";
    html += "<tr>";
    for (const std::string& cell : row) html += Cat("<", tag, ">", Escape(cell), "</", tag, ">");
    html += "</tr>\n";
  }
  return html + "</table>\n";
}

Chart LatencyChart(std::span<const Series> report, std::span<const Summary> summaries,
                   const Measure& measure) {
  Axis x{"milliseconds", INFINITY, 0, /*is_logarithmic=*/true};
  for (const Summary& summary : summaries) {
    x.low = std::fmin(x.low, std::max(0.1, (summary.*measure.values).Percentile(0)));
    x.high = std::fmax(x.high, (summary.*measure.values).Percentile(100));
  }
  Chart chart(measure.title, x, {"% at or below", 0, 100}, 3 * Chart::kWidth / 2);
  for (size_t i = 0; i < report.size(); ++i) {
    const Distribution& values = summaries[i].*measure.values;
    std::vector<std::pair<double, double>> points;
    for (int step = 0; step <= 400 && !values.sorted().empty(); ++step)
      points.emplace_back(values.Percentile(step / 4.0), step / 4.0);
    chart.AddLine(chart.AddKind(report[i].label), points, /*has_dots=*/false);
  }
  return chart;
}

// A closed loop has no set rate, so it is plotted at the rate that it reached.
double RateOf(const Run& run) {
  return run.concurrency > 0 ? Summary(run).PerSecond(static_cast<double>(run.records.size()))
                             : run.rate;
}

Chart AttainmentChart(std::span<const Series> report, const Limits& limits) {
  Axis x{"requests a second", INFINITY, 0, /*is_logarithmic=*/true};
  for (const Series& series : report) {
    x.low = std::min(x.low, RateOf(series.runs.front()));
    x.high = std::max(x.high, RateOf(series.runs.back()));
  }
  Chart chart(Describe(limits), x, {"% within the limits", 0, 100});
  chart.AddRule(100 * kGoodShare);
  for (const Series& series : report) {
    std::vector<std::pair<double, double>> points;
    for (const Run& run : series.runs)
      points.emplace_back(RateOf(run), 100 * Attainment(run, limits));
    chart.AddLine(chart.AddKind(series.label), points, /*has_dots=*/true);
  }
  return chart;
}

Chart Timeline(const Series& series) {
  const std::vector<Record>& all = ChosenRun(series).records;
  const std::span<const Record> records =
      std::span(all).first(std::min(all.size(), kMaxTimelineRequests));
  double end = 0;
  for (const Record& record : records) end = std::max(end, record.start_s + record.total_ms / 1e3);
  Chart chart(
      Cat(series.label, records.size() < all.size() ? Cat(", the first ", records.size()) : ""),
      {"seconds", 0, end}, {"request", 0, static_cast<double>(records.size())}, 3 * Chart::kWidth);
  const int decode = chart.AddKind("decode"), prefill = chart.AddKind("prefill"),
            transfer = chart.AddKind("transfer");
  const int waiting = chart.AddKind("queued, or all before the first token"),
            failed = chart.AddKind("failed");
  for (size_t i = 0; i < records.size(); ++i) {
    const Record& record = records[i];
    const std::string tooltip = Cat("request ", i, " ", record.name, ": ", record.num_prompt_tokens,
                                    " in, ", record.num_output_tokens, " out ", record.error);
    double from = 0;
    const auto until = [&](int kind, double millis) {
      chart.AddBar(kind, record.start_s + from / 1e3, record.start_s + millis / 1e3,
                   static_cast<double>(i), tooltip);
      from = std::max(from, millis);
    };
    if (!record.error_kind.empty())
      until(failed, std::max(record.total_ms, 2 * end));  // Wide enough to see.
    const ServerSplit split = record.split.value_or(ServerSplit());
    const double first = record.first_token_ms.value_or(0);
    until(waiting, first - split.transfer_ms - split.prefill_ms);
    until(prefill, first - split.transfer_ms);
    until(transfer, first);
    until(decode, record.total_ms);
  }
  return chart;
}

}  // namespace

std::string AsSvg(std::span<const Series> report) {
  std::string charts;
  int width = 0;
  for (const Limits& limits : report.front().limits)
    charts += AttainmentChart(report, limits).Svg(std::exchange(width, width + Chart::kWidth));
  return Cat(R"(<svg xmlns="http://www.w3.org/2000/svg" width=")", width, R"(" height=")",
             Chart::kHeight, R"(" viewBox="0 0 )", width, " ", Chart::kHeight, "\">\n", charts,
             "</svg>\n");
}

std::string AsHtml(std::span<const Series> report) {
  std::string html = kHead;
  for (const std::string& line : HeadlinesOf(report)) html += Cat("<p>", Escape(line), "</p>\n");
  html += "<ul>\n";
  for (const std::string& note : NotesOf(report)) html += Cat("<li>", Escape(note), "</li>\n");
  html += "</ul><section>\n";
  for (const Table& table : TablesOf(report)) html += TableHtml(table);
  html += "</section><h2>Attainment against rate</h2>\n";
  for (const Limits& limits : report.front().limits) html += AttainmentChart(report, limits).Svg();
  html += "<h2>Latency</h2>\n";
  std::vector<Summary> summaries;
  for (const Series& series : report) summaries.emplace_back(ChosenRun(series));
  for (const Measure& measure : kLatencies) html += LatencyChart(report, summaries, measure).Svg();
  html += "<h2>Requests by phase</h2>\n";
  for (const Series& series : report) html += Timeline(series).Svg();
  return html + "</body></html>\n";
}

}  // namespace kvrelay::load
