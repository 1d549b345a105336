#include "common/worker/communicators.h"

#include <algorithm>

#include "common/base/units.h"
#include "common/transfer/nccl/communicator_pool.h"
#include "common/worker/memory.h"

namespace kvrelay {
namespace {

// The most that a communicator of two ranks has been reported to take.
constexpr int64_t kCommunicatorBytes = 100 << 20;

absl::StatusOr<std::unique_ptr<CommunicatorPool>> OpenPool(const WorkerOptions& options,
                                                           std::span<Backend* const> ranks,
                                                           bool is_split, int64_t promised_bytes) {
  if (!ranks.front()->accelerator())
    return absl::FailedPreconditionError("NCCL needs a GPU, and the model is on the CPU");
  if (is_split) return absl::FailedPreconditionError("NCCL needs every layer on the GPU");
  if (!options.tls.cert.empty()) {
    if (options.transport == Transport::kAuto)
      return absl::FailedPreconditionError("TLS is on, and NCCL is not encrypted");
    LogWarning("--transport nccl sends KV unencrypted, although TLS is on");
  }
  constexpr int64_t kStagingBytes =
      CommunicatorPool::kNumStagingBuffers * StagingBuffer::kCapacityBytes;
  const int64_t num_fitting =
      (SpareBytes(options.gpu_memory, FullestDevice(options.gpu_memory, ranks)) - promised_bytes -
       kStagingBytes) /
      kCommunicatorBytes;
  if (num_fitting < 1) {
    return Error(absl::StatusCode::kResourceExhausted, "NCCL needs ",
                 FormatBytes(kStagingBytes + kCommunicatorBytes),
                 " of the GPU's memory beside the KV pool; lower --kv-memory");
  }
  const int max_communicators =
      static_cast<int>(std::min<int64_t>(options.max_communicators, num_fitting));
  try {
    RankFactories factories;
    for (Backend* rank : ranks)
      factories.push_back(rank->accelerator()->CreateCommunicatorFactory());
    auto pool = std::make_unique<CommunicatorPool>(
        std::move(factories), CommunicatorOptions{max_communicators, options.stall_timeout,
                                                  options.transport == Transport::kNccl});
    LogInfo("transport: ", pool->end().library(), " with up to ", max_communicators,
            " peers that pass a probe, and otherwise gRPC; this is worker ",
            pool->end().worker_id());
    return pool;
  } catch (const std::exception& error) {
    return absl::FailedPreconditionError(error.what());
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<CommunicatorPool>> OpenCommunicatorPool(
    const WorkerOptions& options, std::span<Backend* const> ranks, bool is_split,
    int64_t promised_bytes) {
  if (options.transport == Transport::kGrpc) return nullptr;
  absl::StatusOr<std::unique_ptr<CommunicatorPool>> pool =
      OpenPool(options, ranks, is_split, promised_bytes);
  if (pool.ok()) return pool;
  if (options.transport == Transport::kNccl) return Annotate(pool.status(), "--transport nccl");
  LogInfo("transport: gRPC, as ", pool.status().message());
  return nullptr;
}

}  // namespace kvrelay
