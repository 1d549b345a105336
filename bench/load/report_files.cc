#include "bench/load/report_files.h"

#include <absl/strings/str_join.h>

#include <algorithm>

#include "bench/load/csv.h"
#include "bench/load/summary.h"
#include "common/base/file.h"
#include "common/base/json.h"
#include "common/base/status.h"

namespace kvrelay::load {
namespace {

constexpr int kVersion = 1;

// Calls visit(name, member) for each member of a record that is a single number or text.
template <typename AnyRecord, typename Visit>
void VisitPlain(AnyRecord& record, Visit visit) {
  visit("name", record.name);
  visit("prompt_digest", record.prompt_digest);
  visit("start_s", record.start_s);
  visit("lag_ms", record.lag_ms);
  visit("first_token_ms", record.first_token_ms);
  visit("per_token_ms", record.per_token_ms);
  visit("total_ms", record.total_ms);
  visit("prompt_tokens", record.num_prompt_tokens);
  visit("output_tokens", record.num_output_tokens);
  visit("cached_tokens", record.num_cached_tokens);
  visit("remote_tokens", record.num_remote_tokens);
  visit("kv_bytes", record.kv_bytes);
  visit("fell_back", record.fell_back);
  visit("error_kind", record.error_kind);
  visit("error", record.error);
}

constexpr std::pair<const char*, double ServerSplit::*> kSplitParts[] = {
    {"queue_ms", &ServerSplit::queue_ms},
    {"prefill_ms", &ServerSplit::prefill_ms},
    {"transfer_ms", &ServerSplit::transfer_ms}};

template <typename T>
OrderedJson ToJson(const T& value) {
  return value;
}
template <typename T>
OrderedJson ToJson(const std::optional<T>& value) {
  return value ? OrderedJson(*value) : OrderedJson();
}

template <typename T>
void Read(const Json& json, T& value) {
  json.get_to(value);
}
template <typename T>
void Read(const Json& json, std::optional<T>& value) {
  if (!json.is_null()) value = json.get<T>();
}

OrderedJson PlainMembers(const Record& record) {
  OrderedJson json;
  VisitPlain(record, [&](const char* name, const auto& value) { json[name] = ToJson(value); });
  for (const auto& [name, part] : kSplitParts)
    json[name] = record.split ? OrderedJson(*record.split.*part) : OrderedJson();
  json["accepted_draft_tokens"] = ToJson(record.num_accepted_drafts);
  return json;
}

Record ReadRecord(const Json& json) {
  Record record{.gaps_ms = json.at("gaps_ms"), .answers = json.at("answers")};
  VisitPlain(record, [&](const char* name, auto& value) { Read(json.at(name), value); });
  if (const Json* accepted = FindMember(json, "accepted_draft_tokens"))
    Read(*accepted, record.num_accepted_drafts);
  if (!json.at("queue_ms").is_null()) record.split.emplace();
  for (const auto& [name, part] : kSplitParts) {
    if (record.split) Read(json.at(name), *record.split.*part);
  }
  return record;
}

OrderedJson SummaryJson(const Run& run, std::span<const Limits> all_limits) {
  const Summary summary(run);
  OrderedJson json = {
      {"requests", run.records.size()},
      {"succeeded", summary.num_succeeded},
      {"errors", OrderedJson::object()},
      {"duration_s", summary.duration_s},
      {"max_open", summary.max_open},
      {"requests_per_s", summary.PerSecond(summary.num_succeeded)},
      {"prompt_tokens_per_s", summary.PerSecond(static_cast<double>(summary.num_prompt_tokens))},
      {"output_tokens_per_s", summary.PerSecond(static_cast<double>(summary.num_output_tokens))},
      {"prompt_tokens", summary.num_prompt_tokens},
      {"output_tokens", summary.num_output_tokens},
      {"cached_tokens", summary.num_cached_tokens},
      {"remote_tokens", summary.num_remote_tokens},
      {"accepted_draft_tokens", ToJson(summary.num_accepted_drafts)},
      {"accepted_draft_share", summary.AcceptedDraftShare()},
      {"kv_bytes", summary.kv_bytes},
      {"fallbacks", summary.num_fallbacks}};
  for (const auto& [kind, error] : summary.errors) json["errors"][kind] = error.count;
  for (const auto& measures : {std::span(kLatencies), std::span(kOtherTimes)}) {
    for (const Measure& measure : measures) {
      const Distribution& values = summary.*measure.values;
      json[measure.key] = {{"mean", values.Mean()},        {"p50", values.Percentile(50)},
                           {"p90", values.Percentile(90)}, {"p95", values.Percentile(95)},
                           {"p99", values.Percentile(99)}, {"max", values.Percentile(100)}};
    }
  }
  for (const Limits& limits : all_limits) {
    json["attainment"][limits.name] = Attainment(run, limits);
    json["within_limits_per_s"][limits.name] = summary.PerSecond(CountWithin(run, limits));
  }
  return json;
}

OrderedJson SeriesJson(const Series& series) {
  OrderedJson json = {{"label", series.label},        {"target", series.target},
                      {"workload", series.workload},  {"sweep", series.is_sweep},
                      {"model", series.server.model}, {"machine", series.server.machine}};
  for (const Limits& limits : series.limits) {
    json["limits"].push_back({{"name", limits.name},
                              {"first_token_ms", limits.first_token_ms},
                              {"per_token_ms", limits.per_token_ms}});
    if (series.is_sweep) json["goodput"][limits.name] = GoodputOf(series.runs, limits).rate;
  }
  for (const Run& run : series.runs) {
    OrderedJson records;
    for (const Record& record : run.records) {
      OrderedJson members = PlainMembers(record);
      members["answers"] = record.answers;
      members["gaps_ms"] = record.gaps_ms;
      records.push_back(std::move(members));
    }
    json["runs"].push_back({{"rate", run.rate},
                            {"concurrency", run.concurrency},
                            {"word_seed", run.word_seed},
                            {"harness_cpu_s", run.cpu_s},
                            {"summary", SummaryJson(run, series.limits)},
                            {"requests", std::move(records)}});
  }
  return json;
}

Series ReadSeries(const Json& json) {
  Series series{json.at("label"), json.at("target"), json.at("workload"), json.at("sweep")};
  series.server = {json.value("model", ""), json.value("machine", "")};
  for (const Json& limits : json.at("limits"))
    series.limits.push_back(
        {limits.at("name"), limits.at("first_token_ms"), limits.at("per_token_ms")});
  for (const Json& each : json.at("runs")) {
    Run& run = series.runs.emplace_back(Run{each.at("rate"),
                                            each.at("concurrency"),
                                            each.at("harness_cpu_s"),
                                            {},
                                            each.value("word_seed", uint64_t{0})});
    for (const Json& record : each.at("requests")) run.records.push_back(ReadRecord(record));
  }
  return series;
}

bool IsWhole(const Series& series) {
  return !series.limits.empty() && !series.runs.empty() &&
         std::ranges::none_of(series.runs, [](const Run& run) { return run.records.empty(); });
}

}  // namespace

std::string AsJson(std::span<const Series> report) {
  OrderedJson json = {{"version", kVersion}};
  for (const Series& series : report) json["series"].push_back(SeriesJson(series));
  return json.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::string AsCsv(std::span<const Series> report) {
  std::string csv = "label,rate,concurrency";
  const OrderedJson blank = PlainMembers({});
  for (const auto& [name, value] : blank.items()) csv += "," + name;
  csv += ",max_gap_ms,answer\r\n";
  for (const Series& series : report) {
    for (const Run& run : series.runs) {
      for (const Record& record : run.records) {
        csv += Cat(TextCell(series.label), ",", run.rate, ",", run.concurrency);
        for (const OrderedJson& value : PlainMembers(record)) {
          csv += Cat(",", value.is_string() ? TextCell(value.get<std::string>())
                          : value.is_null() ? ""
                                            : value.dump());
        }
        csv += Cat(",", record.gaps_ms.empty() ? "" : Cat(std::ranges::max(record.gaps_ms)), ",",
                   TextCell(absl::StrJoin(record.answers, "\n")), "\r\n");
      }
    }
  }
  return csv;
}

absl::StatusOr<std::vector<Series>> ReadReport(const std::string& path) {
  KVRELAY_ASSIGN_OR_RETURN(const std::string text, ReadUserText(path));
  const auto refuse = [&](std::string_view why) {
    return InvalidArgument(path, " is not what --json writes: ", why);
  };
  std::vector<Series> report;
  try {
    const Json json = Json::parse(text);
    if (json.at("version") != kVersion) return refuse("it is of a later version");
    for (const Json& series : json.at("series")) report.push_back(ReadSeries(series));
  } catch (const Json::exception& error) {
    return refuse(error.what());
  }
  if (report.empty() || !std::ranges::all_of(report, IsWhole))
    return refuse("a part of it is empty");
  return report;
}

}  // namespace kvrelay::load
