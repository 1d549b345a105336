#pragma once

#include <absl/status/status.h>

#include <map>
#include <string>
#include <vector>

namespace kvrelay::command {

// Values by flag, such as {"--threads", "4"}. The workers check them.
using WorkerFlags = std::map<std::string, std::string>;

struct UpOptions {
  std::string model;
  WorkerFlags shared;
  // If the two workers run on the same cores, sharing a prompt would gain nothing.
  WorkerFlags decode_only = {{"--remote-prefill-min", "0"}};
  WorkerFlags prefill_only;
  bool has_prefill_worker = true;
  bool stops_on_eof = false;
  // The decode worker's switches and repeatable flags, word by word.
  std::vector<std::string> decode_arguments;
};

// Runs the two workers that lie beside this executable until SIGINT or SIGTERM. A prefill worker
// that ends is started again; if the decode worker ends, this fails. It takes over those signals,
// so call it from a process with no other thread.
absl::Status Up(const UpOptions& options);

}  // namespace kvrelay::command
