// From options to the plan of a run. With --seed, the plan is the same on every machine.
#pragma once

#include <absl/status/statusor.h>

#include <span>

#include "bench/load/options.h"
#include "bench/load/plan.h"

namespace kvrelay::load {

// Reads the file that the options name, if any.
absl::StatusOr<Plan> MakePlan(const Options& options);

// Puts a line of made-up words before each of the user's own prompts, so that a run with a new seed
// finds none of them in the server's prefix cache. All get the same words, so prefixes that the
// prompts share with each other stay shared.
void PrefixOwnPrompts(Plan& plan);

// Returns the plan with its arrival times scaled to a mean of `rate` requests a second.
Plan AtRate(Plan plan, double rate);

// Returns the made-up words of the passages, each with a space before it.
std::string Spell(std::span<const Passage> passages, uint64_t seed);

// Describes the traffic for a report, apart from its rate.
std::string DescribeWorkload(const Options& options);

}  // namespace kvrelay::load
