#pragma once

#include <atomic>

#include "bench/load/target.h"

namespace kvrelay::load {

struct DriverOptions {
  bool is_chat = false;
  bool shows_progress = false;  // on standard error
  // Once it is set, nothing more is sent and what is open is cancelled.
  const std::atomic<bool>* is_interrupted = nullptr;
};

// Equal for requests that must get the same answer.
std::string DigestOf(const Plan& plan, size_t index, bool is_chat);

// Sends the plan's requests, each at its time whatever has become of the others, and waits for all.
// The records are in the plan's order. After an interruption, only those that had ended are there.
Run Drive(const Plan& plan, Target& target, const DriverOptions& options);

}  // namespace kvrelay::load
