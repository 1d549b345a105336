#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <memory>
#include <optional>

#include "common/engine/kv_source.h"
#include "common/kv/kv_manager.h"
#include "common/transfer/receiver.h"
#include "common/worker/options.h"
#include "kernels/backend.h"
#include "kvrelay/v1/inference.pb.h"

namespace grpc {
class Channel;
}

namespace kvrelay {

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

  // Makes as many hand-offs as move `size_bytes`, and returns the size of their payloads.
  absl::StatusOr<int64_t> Fetch(int64_t size_bytes);

 private:
  PageFetcher() = default;

  Fingerprint fingerprint_;
  ReceiverOptions options_;
  std::shared_ptr<grpc::Channel> channel_;
  // Each of these needs the ones before it.
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<KvStore> store_;
  std::optional<KvManager> kv_;
  TaskQueue tasks_;
  std::optional<KvImport> import_;
};

}  // namespace kvrelay
