#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "common/engine/engine.h"

namespace kvrelay {

struct Counter {
  std::string name;  // without "kvrelay_" and "_total"
  std::string help;
  int64_t value = 0;
};

// Prometheus's text format: what both workers export, then the role's own counters.
std::string RenderMetrics(const EngineStats& stats, const std::vector<Counter>& role_counters);

}  // namespace kvrelay
