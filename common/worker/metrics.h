#pragma once

#include <string>
#include <utility>
#include <vector>

#include "common/engine/engine.h"

namespace prometheus {
struct MetricFamily;
}

namespace kvrelay {

// The metrics of one scrape. Names get the prefix "kvrelay_", and counters the suffix "_total".
class MetricsPage {
 public:
  // A value for each value of one label.
  using Values = std::vector<std::pair<const char*, int64_t>>;

  MetricsPage();
  ~MetricsPage();

  void Counter(const char* name, const char* help, int64_t value);
  void Counter(const char* name, const char* help, const char* label, const Values& values);
  void Gauge(const char* name, const char* help, int64_t value);
  void Gauge(const char* name, const char* help, const char* label, const Values& values);
  void Distribution(const char* name, const char* help, const Histogram& histogram);

  // What both workers export.
  void AddEngine(const EngineStats& stats);
  void AddDevices(const ModelInfo& model);
  // What the Gateway API Inference Extension reads, under vLLM's names.
  void AddGatewayGauges(const EngineStats& stats, const EngineLimits& limits);

  // In Prometheus's text format.
  std::string Render() const;

 private:
  std::vector<prometheus::MetricFamily> families_;
};

}  // namespace kvrelay
