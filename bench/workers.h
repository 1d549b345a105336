// The workers that kvrelay-transfer-bench and kvrelay-session-bench measure.
#pragma once

#include <absl/status/statusor.h>

#include <chrono>
#include <list>
#include <optional>
#include <string>
#include <vector>

#include "client/client.h"
#include "client/command/worker_process.h"
#include "common/base/token.h"
#include "common/worker/options.h"

namespace kvrelay {

// The time limit for a worker to start, and for a prompt to be computed.
inline constexpr std::chrono::milliseconds kWorkerTimeout = std::chrono::minutes(10);

std::vector<Token> RandomTokens(int num_tokens, int vocab_size);

// Returns the workers' flags for the model, threads and KV cache. Each one that the user gives is
// also appended to `arguments`.
std::vector<Flag> PassedOnFlags(WorkerOptions& options, std::vector<std::string>& arguments);

// The worker programs beside ours, run as children on loopback. They end with this object.
class Workers {
 public:
  explicit Workers(std::vector<std::string> shared_arguments)
      : shared_arguments_(std::move(shared_arguments)) {}

  absl::StatusOr<Address> StartPrefill() { return Start("kvrelay-prefill", {}); }
  // Without `prefill`, the decode worker computes prompts itself.
  absl::StatusOr<Client> StartDecode(const std::optional<Address>& prefill,
                                     std::optional<DType> wire_dtype);

  // The process id of the worker that was started last.
  pid_t newest_pid() const { return processes_.front().pid(); }

 private:
  absl::StatusOr<Address> Start(const std::string& program, std::vector<std::string> arguments);

  const std::vector<std::string> shared_arguments_;
  std::list<command::WorkerProcess> processes_;
};

// Generates the first token for a new random prompt. Fails unless all of the prompt was computed
// afresh, on the worker that `is_remote` says.
absl::StatusOr<v1::GenerateResponse> FirstToken(const Client& client, int num_tokens,
                                                int vocab_size, bool is_remote);

}  // namespace kvrelay
