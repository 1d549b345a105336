// From options to the plan of a run. The same options give the same plan on every machine.
#pragma once

#include <absl/status/statusor.h>

#include <span>

#include "bench/load/options.h"
#include "bench/load/plan.h"

namespace kvrelay::load {

// Reads the file that the options name, if any.
absl::StatusOr<Plan> MakePlan(const Options& options);

// The same requests, sooner or later.
Plan AtRate(Plan plan, double rate);

// Every word has a space before it.
std::string Spell(std::span<const Passage> passages, uint64_t seed);

// What a report says of the traffic, apart from its rate.
std::string DescribeWorkload(const Options& options);

}  // namespace kvrelay::load
