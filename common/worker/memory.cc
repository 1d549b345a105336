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

// A split leaves room for a pool of this many tokens, unless a flag says how many.
constexpr int kDefaultSplitTokens = 4096;
// The driver rounds each of a layer's four matrices up by as much as 2 MiB.
constexpr int64_t kRoundingBytesPerLayer = 8 << 20;

// What comes with a pool, at most: the scratch memory of sampling, edits and transfers.
int64_t OverheadBytes(int vocab_size, int64_t pool_bytes) {
  return int64_t{512} * vocab_size + std::min<int64_t>(pool_bytes / 32, 64 << 20) + (8 << 20);
}

// The most that a device's part of the pool may take, and what it takes by default.
struct PoolRoom {
  PoolRoom(int vocab_size, int64_t spare_bytes)
      : max_bytes(std::max<int64_t>(0, spare_bytes - OverheadBytes(vocab_size, spare_bytes))),
        default_bytes(max_bytes - std::min(max_bytes / 10, kMaxMarginBytes)) {}

  int64_t max_bytes;
  int64_t default_bytes;
};

// The part of `size_bytes` that falls to `part` layers, if `whole` layers take all of it.
int64_t ShareOf(int64_t size_bytes, int part, int whole) {
  if (part == whole) return size_bytes;
  return static_cast<int64_t>(std::min(0x1p62, static_cast<double>(size_bytes) * part / whole));
}

// The size of the whole pool, given that of the device's part.
absl::StatusOr<int64_t> DevicePoolBytes(const WorkerOptions& options, const ModelInfo& model,
                                        const DeviceMemoryUse& use) {
  const PoolRoom room(model.vocab_size, SpareBytes(options.gpu_memory, use));
  const int num_own = model.num_layers - model.split.num_host_layers;
  const std::optional<int64_t> given = options.kv_memory_bytes;
  if (room.max_bytes > 0 &&
      ShareOf(given.value_or(0), num_own, model.num_layers) <= room.max_bytes) {
    return given.value_or(ShareOf(room.default_bytes, model.num_layers, num_own));
  }
  return InvalidArgument("the weights and activations take ", FormatBytes(use.ours),
                         ", which leaves ", FormatBytes(room.max_bytes),
                         " of the GPU's memory, or of --gpu-memory, for the KV pool; lower "
                         "--kv-memory, --max-batch, --weights or --gpu-layers");
}

// An upper bound on what Model::Reserve() takes on a device.
int64_t ActivationBytes(const WorkerOptions& options, const DecoderConfig& config) {
  const PassLimits pass =
      options.engine.LargestPass({.max_context = config.max_context}, options.page_size);
  const int64_t hidden = config.hidden_size, queries = config.query_size(), mlp = config.mlp_size;
  const int64_t qkv = queries + 2 * config.key_size();
  const int64_t widest_input = std::max({hidden, queries, mlp});
  // The rows between ops, a product's inputs, and attention's lists.
  const int64_t row_floats =
      2 * hidden + qkv + queries + 2 * mlp + widest_input + 2 * config.head_dim + 64;
  // Attention cuts a small batch into as many stretches as fill the device.
  const int64_t partial_floats =
      std::max(pass.num_rows, 1024 / config.num_kv_heads) * (queries + 2 * config.num_heads);
  const int64_t num_floats = pass.num_rows * row_floats + partial_floats + pass.num_pages +
                             pass.num_sequences * (hidden + config.vocab_size) +
                             Model::kMaxEmbeddedTokens * hidden;
  // Quantised weights are widened to bf16, about 32 MiB at a time.
  const int64_t largest_matrix = hidden * std::max({qkv, 2 * mlp, int64_t{config.vocab_size}});
  const int64_t slab_bytes = std::min(2 * largest_matrix, (32 << 20) + 512 * widest_input);
  return num_floats * sizeof(float) +
         (options.load.weights == WeightFormat::kAsStored ? 0 : slab_bytes);
}

}  // namespace

int64_t SpareBytes(const MemoryLimit& limit, const DeviceMemoryUse& use) {
  const int64_t allowed =
      limit.size_bytes.value_or(limit.share.value_or(1) * static_cast<double>(use.total));
  return std::max<int64_t>(0, std::min(allowed - use.ours, use.free - kDriverBytes));
}

int CountFittingLayers(const WorkerOptions& options, const DecoderConfig& config,
                       const ModelSizes& sizes, DeviceMemoryUse use) {
  const int num_layers = config.num_layers;
  use.free -= num_layers * kRoundingBytesPerLayer;
  const int64_t spare_bytes =
      SpareBytes(options.gpu_memory, use) - ActivationBytes(options, config);
  const auto room = [&](int count) {
    return PoolRoom(config.vocab_size, spare_bytes - sizes.BytesBeyond(num_layers - count));
  };

  const int num_tokens = options.engine.max_context > 0
                             ? options.engine.max_context
                             : std::min(config.max_context, kDefaultSplitTokens);
  const KvGeometry geometry{num_layers, config.num_kv_heads, config.head_dim, options.page_size,
                            options.kv_dtype};
  const int64_t least_bytes = CeilDiv(num_tokens, options.page_size) * geometry.PageBytes();
  const std::optional<int64_t> given = options.kv_memory_bytes;
  // A large --kv-memory alone splits no model: it is refused instead.
  if (given && room(num_layers).max_bytes >= std::min(*given, least_bytes)) return num_layers;
  for (int count = num_layers; count > 0; --count) {
    const int64_t room_bytes = given ? room(count).max_bytes : room(count).default_bytes;
    if (ShareOf(given.value_or(least_bytes), count, num_layers) <= room_bytes) return count;
  }
  return 0;
}

int64_t ResidentWeightBytes(const WorkerOptions& options, const ModelInfo& model) {
  if (!options.offload_dir.empty()) return 0;
  int64_t size_bytes = model.weight_bytes;
  for (const Placement& part : model.placement) {
    if (part.is_accelerator) size_bytes -= part.weight_bytes;
  }
  return size_bytes;
}

absl::StatusOr<int> SizeKvPool(const WorkerOptions& options, const ModelInfo& model,
                               const std::optional<DeviceMemoryUse>& device) {
  const int64_t page_bytes = model.Geometry(options.page_size, options.kv_dtype).PageBytes();
  // A quarter leaves room for a second worker on the same machine, and for all else that they need.
  const int64_t spare_bytes =
      std::max<int64_t>(0, options.resources.memory_bytes - ResidentWeightBytes(options, model));
  int64_t size_bytes = options.kv_memory_bytes.value_or(spare_bytes / 4);
  if (device) {
    KVRELAY_ASSIGN_OR_RETURN(size_bytes, DevicePoolBytes(options, model, *device));
    if (const int count = model.split.num_host_layers; count > 0 && !options.kv_memory_bytes) {
      size_bytes = std::min(size_bytes, ShareOf(spare_bytes / 4, model.num_layers, count));
    }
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
