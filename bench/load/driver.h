#pragma once

#include <atomic>

#include "bench/load/target.h"

namespace kvrelay::load {

struct DriverOptions {
  bool is_chat = false;
  bool shows_progress = false;  // On standard error.
  // Once this is true, nothing more is sent and the open requests are cancelled.
  const std::atomic<bool>* is_interrupted = nullptr;
};

// Returns a digest that is equal for requests that must get the same answer.
std::string DigestOf(const Plan& plan, size_t index, bool is_chat);

// Sends each of the plan's requests at its time, however late the others are, and waits for all of
// them. The records are in the plan's order. After an interruption, only the requests that had
// ended have one.
Run Drive(const Plan& plan, Target& target, const DriverOptions& options);

}  // namespace kvrelay::load
