#include "common/worker/metrics.h"

#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>

#include "common/base/status.h"

namespace kvrelay {
namespace {

using prometheus::MetricFamily;
using prometheus::MetricType;

MetricFamily GaugeByState(const char* name, const char* help,
                          std::initializer_list<std::pair<const char*, int>> values) {
  MetricFamily family{Cat("kvrelay_", name), help, MetricType::Gauge};
  for (const auto& [state, value] : values) {
    prometheus::ClientMetric& metric = family.metric.emplace_back();
    metric.label = {{"state", state}};
    metric.gauge.value = value;
  }
  return family;
}

MetricFamily FamilyOf(const Counter& counter) {
  MetricFamily family{Cat("kvrelay_", counter.name, "_total"), counter.help, MetricType::Counter};
  family.metric.emplace_back().counter.value = static_cast<double>(counter.value);
  return family;
}

}  // namespace

std::string RenderMetrics(const EngineStats& stats, const std::vector<Counter>& role_counters) {
  std::vector<MetricFamily> families = {
      GaugeByState("kv_pages", "Pages of the KV pool.",
                   {{"free", stats.pages.num_free},
                    {"cached", stats.pages.num_cached},
                    {"in_use", stats.pages.num_in_use}}),
      GaugeByState("requests", "Requests in the engine.",
                   {{"waiting", stats.num_queued}, {"running", stats.num_running}}),
  };
  const EngineTotals& totals = stats.totals;
  const Counter counters[] = {
      {"prompt_tokens", "Tokens of admitted prompts.", totals.num_prompt_tokens},
      {"cached_tokens", "Prompt tokens found in the prefix cache.", totals.num_cached_tokens},
      {"computed_tokens", "Tokens run through the model here.", totals.num_computed_tokens},
      {"evictions", "Cached pages given up for their room.", stats.pages.num_evictions},
  };
  for (const Counter& counter : counters) families.push_back(FamilyOf(counter));
  for (const Counter& counter : role_counters) families.push_back(FamilyOf(counter));
  return prometheus::TextSerializer().Serialize(families);
}

}  // namespace kvrelay
