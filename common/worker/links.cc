#include "common/worker/links.h"

#include <algorithm>

#include "common/base/units.h"
#include "common/transfer/link_hub.h"
#include "common/worker/memory.h"

namespace kvrelay {
namespace {

// The most that a communicator of two ranks has been reported to take.
constexpr int64_t kLinkBytes = 100 << 20;

absl::StatusOr<std::unique_ptr<LinkHub>> OpenHub(const WorkerOptions& options, Accelerator* device,
                                                 bool is_split, int64_t promised_bytes) {
  if (!device)
    return absl::FailedPreconditionError("NCCL needs a GPU, and the model is on the CPU");
  if (is_split) return absl::FailedPreconditionError("NCCL needs every layer on the GPU");
  if (!options.tls.cert.empty()) {
    if (options.transport == Transport::kAuto)
      return absl::FailedPreconditionError("TLS is on, and NCCL is not encrypted");
    LogWarning("--transport nccl sends KV unencrypted, although TLS is on");
  }
  constexpr int64_t kParcelBytes = LinkHub::kNumParcels * StagingBuffer::kCapacityBytes;
  const int64_t num_fitting =
      (SpareBytes(options.gpu_memory, device->memory()) - promised_bytes - kParcelBytes) /
      kLinkBytes;
  if (num_fitting < 1) {
    return Error(absl::StatusCode::kResourceExhausted, "NCCL needs ",
                 FormatBytes(kParcelBytes + kLinkBytes),
                 " of the GPU's memory beside the KV pool; lower --kv-memory");
  }
  const int max_links = static_cast<int>(std::min<int64_t>(options.max_links, num_fitting));
  try {
    auto hub = std::make_unique<LinkHub>(
        device->LoadLinks(),
        LinkOptions{max_links, options.stall_timeout, options.transport == Transport::kNccl});
    LogInfo("transport: ", hub->end().library(), " with up to ", max_links,
            " peers that pass a probe, and otherwise gRPC; this is worker ",
            hub->end().worker_id());
    return hub;
  } catch (const std::exception& error) {
    return absl::FailedPreconditionError(error.what());
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<LinkHub>> OpenLinks(const WorkerOptions& options,
                                                   Accelerator* device, bool is_split,
                                                   int64_t promised_bytes) {
  if (options.transport == Transport::kGrpc) return nullptr;
  absl::StatusOr<std::unique_ptr<LinkHub>> hub = OpenHub(options, device, is_split, promised_bytes);
  if (hub.ok()) return hub;
  if (options.transport == Transport::kNccl) return Annotate(hub.status(), "--transport nccl");
  LogInfo("transport: gRPC, as ", hub.status().message());
  return nullptr;
}

}  // namespace kvrelay
