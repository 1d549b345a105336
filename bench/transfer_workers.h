// The workers that kvrelay-transfer-bench measures, and what it asks of them.
#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "client/client.h"
#include "client/command/worker_process.h"
#include "common/engine/kv_source.h"
#include "common/transfer/receiver.h"
#include "common/worker/options.h"
#include "kernels/backend.h"

namespace grpc {
class Channel;
}

namespace kvrelay {

std::vector<Token> RandomTokens(int num_tokens, int vocab_size);

// The workers' flags for the model, threads and KV cache. Those that are given join `arguments`.
std::vector<Flag> PassedOnFlags(WorkerOptions& options, std::vector<std::string>& arguments);

// The worker programs beside ours, run as children on loopback. They end with this object.
class Workers {
 public:
  explicit Workers(std::vector<std::string> shared_arguments)
      : shared_arguments_(std::move(shared_arguments)) {}

  absl::StatusOr<Address> StartPrefill() { return Start("kvrelay-prefill", {}); }
  // Without `prefill` it serves alone.
  absl::StatusOr<Client> StartDecode(const std::optional<Address>& prefill,
                                     std::optional<DType> wire_dtype);

 private:
  absl::StatusOr<Address> Start(const std::string& program, std::vector<std::string> arguments);

  const std::vector<std::string> shared_arguments_;
  std::list<command::WorkerProcess> processes_;
};

// The first token of a new random prompt. Fails unless all of the prompt was computed afresh, and
// on the worker that `is_remote` says.
absl::StatusOr<v1::GenerateResponse> FirstToken(const Client& client, int num_tokens,
                                                int vocab_size, bool is_remote);

// Fetches one prompt's KV into pages of this process, again and again, as a decode worker would.
// After the first time the prefill worker has it cached, so nothing is computed.
class PageFetcher {
 public:
  // `num_tokens` is rounded down to whole pages, since only those are cached.
  static absl::StatusOr<std::unique_ptr<PageFetcher>> Create(const Address& prefill,
                                                             const v1::GetModelInfoResponse& model,
                                                             const WorkerOptions& options,
                                                             std::optional<DType> wire_dtype,
                                                             int num_tokens);

  // Payload bytes a second, over as many hand-offs as move `size_bytes`.
  absl::StatusOr<double> Measure(int64_t size_bytes);

 private:
  PageFetcher() = default;

  Fingerprint fingerprint_;
  ReceiverOptions options_;
  std::shared_ptr<grpc::Channel> channel_;
  // In the order in which each needs those before it.
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<KvStore> store_;
  std::optional<KvCache> cache_;
  Mailbox mailbox_;
  std::optional<KvImport> import_;
};

}  // namespace kvrelay
