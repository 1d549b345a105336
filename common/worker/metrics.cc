#include "common/worker/metrics.h"

#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>

#include <cmath>

#include "common/base/status.h"

namespace kvrelay {
namespace {

using prometheus::ClientMetric;
using prometheus::MetricType;

ClientMetric Sample(double value, std::vector<ClientMetric::Label> labels = {}) {
  ClientMetric metric;
  metric.label = std::move(labels);
  metric.counter.value = metric.gauge.value = value;
  return metric;
}

std::vector<ClientMetric> Samples(const char* label, const MetricsPage::Values& values) {
  std::vector<ClientMetric> samples;
  for (const auto& [name, value] : values)
    samples.push_back(Sample(static_cast<double>(value), {{label, name}}));
  return samples;
}

}  // namespace

MetricsPage::MetricsPage() = default;
MetricsPage::~MetricsPage() = default;

void MetricsPage::Counter(const char* name, const char* help, int64_t value) {
  families_.push_back({Cat("kvrelay_", name, "_total"),
                       help,
                       MetricType::Counter,
                       {Sample(static_cast<double>(value))}});
}

void MetricsPage::Counter(const char* name, const char* help, const char* label,
                          const Values& values) {
  families_.push_back(
      {Cat("kvrelay_", name, "_total"), help, MetricType::Counter, Samples(label, values)});
}

void MetricsPage::Gauge(const char* name, const char* help, int64_t value) {
  families_.push_back(
      {Cat("kvrelay_", name), help, MetricType::Gauge, {Sample(static_cast<double>(value))}});
}

void MetricsPage::Gauge(const char* name, const char* help, const char* label,
                        const Values& values) {
  families_.push_back({Cat("kvrelay_", name), help, MetricType::Gauge, Samples(label, values)});
}

void MetricsPage::Distribution(const char* name, const char* help, const Histogram& histogram) {
  ClientMetric metric;
  metric.histogram.sample_sum = histogram.sum;
  for (size_t i = 0; i < histogram.counts.size(); ++i) {
    metric.histogram.sample_count += histogram.counts[i];
    metric.histogram.bucket.push_back({metric.histogram.sample_count, i < histogram.bounds->size()
                                                                          ? (*histogram.bounds)[i]
                                                                          : INFINITY});
  }
  families_.push_back({Cat("kvrelay_", name), help, MetricType::Histogram, {metric}});
}

void MetricsPage::AddEngine(const EngineStats& stats) {
  const EngineTotals& totals = stats.totals;
  const int64_t num_ok = totals.outcomes.Of(absl::StatusCode::kOk);
  const int64_t num_cancelled = totals.outcomes.Of(absl::StatusCode::kCancelled);
  Gauge("kv_pages", "Pages of the KV pool.", "state",
        {{"free", stats.pages.num_free},
         {"cached", stats.pages.num_cached},
         {"in_use", stats.pages.num_in_use}});
  Gauge("kv_committed_bytes", "The memory behind the pages.", stats.committed_bytes);
  Gauge("kv_idle_session_pages", "Pages in use that only idle sessions hold.",
        stats.num_idle_session_pages);
  Gauge("requests", "Requests in the engine.", "state",
        {{"waiting", stats.num_queued}, {"running", stats.num_running}});
  Gauge("queued_tokens", "Prompt tokens whose KV is still to come.", stats.num_queued_tokens);
  Counter("requests_ended", "Requests that have left the engine.", "outcome",
          {{"ok", num_ok},
           {"cancelled", num_cancelled},
           {"failed", totals.outcomes.total() - num_ok - num_cancelled}});
  Counter("requests_refused", "Requests that found the worker full.", stats.num_refused);
  Counter("prompt_tokens", "Tokens of admitted prompts.", totals.num_prompt_tokens);
  Counter("cached_tokens", "Prompt tokens found in the prefix cache.", totals.num_cached_tokens);
  Counter("computed_tokens", "Tokens run through the model here.", totals.num_computed_tokens);
  Counter("overlapped_steps", "Steps whose pass was started in the step before.",
          totals.num_overlapped_steps);
  Counter("evictions", "Cached pages given up for their room.", stats.pages.num_evictions);
  Gauge("cache_memory_pages", "Pages in --cache-memory.", stats.tiers.num_in_memory);
  Counter(
      "cache_loaded_pages", "Pages loaded into the pool.", "tier",
      {{"memory", stats.tiers.num_loaded_from_memory}, {"disk", stats.tiers.num_loaded_from_disk}});
  Counter("cache_disk_pages", "Pages written to --cache-dir, dropped instead, or found damaged.",
          "event",
          {{"written", stats.tiers.num_written},
           {"dropped", stats.tiers.num_dropped},
           {"damaged", stats.tiers.num_damaged}});
  Distribution("queue_seconds", "From a request's arrival until it had pages.", totals.queue);
  Distribution("request_seconds", "From a request's arrival to its success.", totals.request);
  Distribution("step_seconds", "A forward pass with its sampling.", totals.step);
  Distribution("batch_sequences", "Sequences in a step.", totals.step_sequences);
  Distribution("batch_tokens", "Tokens in a step.", totals.step_tokens);
}

void MetricsPage::AddDevices(const ModelInfo& model) {
  Values layers;
  for (const Placement& part : model.placement) {
    layers.emplace_back(part.device.c_str(), part.num_layers);
  }
  Gauge("device_layers", "The model's layers on each device.", "device", layers);
}

void MetricsPage::AddGatewayGauges(const EngineStats& stats, const EngineLimits& limits) {
  const auto add = [this](const char* name, const char* help, const ClientMetric& sample) {
    families_.push_back({Cat("vllm:", name), help, MetricType::Gauge, {sample}});
  };
  add("num_requests_waiting", "Requests that wait for pages.", Sample(stats.num_queued));
  add("num_requests_running", "Requests that have pages.", Sample(stats.num_running));
  add("kv_cache_usage_perc", "The share of pages that requests hold, from 0 to 1.",
      Sample(1.0 * (stats.pages.num_in_use - stats.num_idle_session_pages) / limits.num_pages));
  add("cache_config_info", "The KV pool's shape.",
      Sample(1,
             {{"block_size", Cat(limits.page_size)}, {"num_gpu_blocks", Cat(limits.num_pages)}}));
}

std::string MetricsPage::Render() const {
  return prometheus::TextSerializer().Serialize(families_);
}

}  // namespace kvrelay
