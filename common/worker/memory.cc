#include "common/worker/memory.h"

#include <algorithm>

#include "common/base/status.h"
#include "common/base/units.h"

namespace kvrelay {
namespace {

constexpr int64_t kMaxPages = 1 << 26;
// For what the driver takes later on: graphs, and kernels as they are first run.
constexpr int64_t kDriverBytes = 512 << 20;
// By default a tenth is left for links, up to this.
constexpr int64_t kMaxMarginBytes = int64_t{2} << 30;

// What comes with a pool, at most: the scratch memory of sampling, edits and transfers.
int64_t OverheadBytes(const ModelInfo& model, int64_t pool_bytes) {
  return int64_t{512} * model.vocab_size + std::min<int64_t>(pool_bytes / 32, 64 << 20) + (8 << 20);
}

absl::StatusOr<int64_t> DevicePoolBytes(const WorkerOptions& options, const ModelInfo& model,
                                        const DeviceMemoryUse& use) {
  int64_t spare_bytes = SpareBytes(options.gpu_memory, use);
  spare_bytes = std::max<int64_t>(0, spare_bytes - OverheadBytes(model, spare_bytes));
  const int64_t size_bytes =
      options.kv_memory_bytes.value_or(spare_bytes - std::min(spare_bytes / 10, kMaxMarginBytes));
  if (size_bytes <= spare_bytes && spare_bytes > 0) return size_bytes;
  return InvalidArgument("the weights and activations take ", FormatBytes(use.ours),
                         ", which leaves ", FormatBytes(spare_bytes),
                         " of the GPU's memory, or of --gpu-memory, for the KV pool; lower "
                         "--kv-memory, --max-batch or --weights");
}

}  // namespace

int64_t SpareBytes(const MemoryLimit& limit, const DeviceMemoryUse& use) {
  const int64_t allowed = limit.size_bytes.value_or(limit.share * static_cast<double>(use.total));
  return std::max<int64_t>(0, std::min(allowed - use.ours, use.free - kDriverBytes));
}

absl::StatusOr<int> SizeKvPool(const WorkerOptions& options, const ModelInfo& model,
                               const std::optional<DeviceMemoryUse>& device) {
  const int64_t page_bytes = model.Geometry(options.page_size, options.kv_dtype).PageBytes();
  // A quarter leaves room for a second worker on the same machine, and for all else that they need.
  const int64_t spare_bytes =
      std::max<int64_t>(0, options.resources.memory_bytes - model.weight_bytes);
  int64_t size_bytes = options.kv_memory_bytes.value_or(spare_bytes / 4);
  if (device) {
    KVRELAY_ASSIGN_OR_RETURN(size_bytes, DevicePoolBytes(options, model, *device));
  }
  int64_t num_pages = std::min(size_bytes / page_bytes, kMaxPages);
  if (num_pages == 0) {
    return InvalidArgument("a KV pool of ", FormatBytes(size_bytes), " holds no page of ",
                           FormatBytes(page_bytes), "; raise --kv-memory or the memory limit");
  }
  if (!options.kv_memory_bytes) {
    const int64_t num_full_batch_pages =
        options.engine.budget.max_batch * CeilDiv(model.max_context, options.page_size);
    num_pages = std::min(num_pages, num_full_batch_pages);
  }
  return num_pages;
}

}  // namespace kvrelay
