#include "common/worker/memory.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "common/base/status.h"
#include "common/base/units.h"
#include "common/runtime/sharded_kv_store.h"

namespace kvrelay {
namespace {

constexpr int64_t kMaxPages = 1 << 26;
// Left free for what the driver allocates later: graphs, and kernels as they are first run.
constexpr int64_t kDriverBytes = 512 << 20;
// By default the pool leaves a tenth of the spare memory for NCCL's buffers, but no more than this.
constexpr int64_t kMaxMarginBytes = int64_t{2} << 30;

// A split leaves room for a pool of this many tokens, unless a flag says how many.
constexpr int kDefaultSplitTokens = 4096;
// The driver rounds each of a layer's four matrices up by as much as 2 MiB.
constexpr int64_t kRoundingBytesPerLayer = 8 << 20;

// An upper bound on the scratch memory that sampling, edits and transfers need beside a pool.
int64_t OverheadBytes(int vocab_size, bool has_draft, int64_t pool_bytes) {
  const int num_models = has_draft ? 2 : 1;
  return num_models * (int64_t{528} * vocab_size + std::min<int64_t>(pool_bytes / 32, 64 << 20)) +
         (8 << 20);
}

// The most that a device's part of the pool may take, and what it takes by default.
struct PoolRoom {
  PoolRoom(int vocab_size, bool has_draft, int64_t spare_bytes)
      : max_bytes(
            std::max<int64_t>(0, spare_bytes - OverheadBytes(vocab_size, has_draft, spare_bytes))),
        default_bytes(max_bytes - std::min(max_bytes / 10, kMaxMarginBytes)) {}

  int64_t max_bytes;
  int64_t default_bytes;
};

// A model's KV geometry, before and after it is loaded.
KvGeometry PoolGeometry(const WorkerOptions& options, const DecoderConfig& config) {
  KvGeometry geometry{.page_size = options.page_size, .dtype = options.kv_dtype};
  geometry.SetLayers(config.LayerShapes());
  geometry.window = config.sliding_window();
  return geometry;
}
KvGeometry PoolGeometry(const WorkerOptions& options, const ModelInfo& model) {
  return model.Geometry(options.page_size, options.kv_dtype);
}

// The most that the layers [begin, end) take for each page of the pool, whether that page holds KV
// or is one of those that a recurrent state counts as.
int64_t BytesPerPage(const KvGeometry& geometry, int begin, int end) {
  int64_t page_bytes = 0, state_bytes = 0;
  for (int layer = begin; layer < end; ++layer) {
    const LayerShape shape = geometry.ShapeOf(layer);
    if (shape.has_pages()) page_bytes += shape.SlotBytes(geometry.dtype) * geometry.page_size;
    state_bytes += shape.recurrent.size_bytes();
  }
  if (state_bytes == 0) return page_bytes;
  return std::max(page_bytes, CeilDiv(state_bytes, geometry.PagesPerState()));
}

// The bytes of one page of the pool together with the same page of a draft model's pool, which is
// on the device if any layer is. In a split hybrid, the two sides may add up to more than the
// whole.
struct PageSize {
  PageSize(const KvGeometry& model, int64_t draft_bytes, int num_host_layers, int num_ranks = 1)
      : size_bytes(model.PageBytes() + draft_bytes),
        host_bytes(BytesPerPage(model, 0, num_host_layers)),
        device_bytes(CeilDiv(BytesPerPage(model, num_host_layers, model.num_layers),
                             CountDistinctShards(model, num_ranks))) {
    (num_host_layers < model.num_layers ? device_bytes : host_bytes) += draft_bytes;
  }

  int64_t size_bytes;
  int64_t host_bytes;
  int64_t device_bytes;  // On one rank.
};

// The widths of the buffers that all layers share, in floats for each row.
struct WidestActivations {
  explicit WidestActivations(const DecoderConfig& config) : mlp(config.layer_inputs.size) {
    for (const LayerConfig& layer : config.layers) {
      const std::optional<DeltaNetConfig>& net = layer.delta_net;
      const AttentionConfig& attention = layer.attention;
      projected = std::max<int64_t>(
          projected,
          net ? net->projected_size() : std::max(attention.qkv_size(), attention.projected_size()));
      mixed = std::max<int64_t>(mixed, net ? net->value_size() : attention.query_size());

      const FeedForwardConfig& feed_forward = layer.feed_forward;
      mlp = std::max<int64_t>({mlp, feed_forward.size, feed_forward.shared_size});
      if (!feed_forward.has_experts()) continue;
      // A row's scores and places in the experts' lists, its input and results, and the buffers of
      // each choice.
      const Routing& routing = feed_forward.routing;
      const int64_t hidden = config.hidden_size;
      const int num_results = feed_forward.shared == SharedMlp::kNone ? 1 : 2;
      experts = std::max(experts, 2 * routing.num_experts + (1 + num_results) * hidden +
                                      routing.num_active * (3 * feed_forward.size + hidden + 2));
    }
  }

  int64_t projected = 0;
  int64_t mixed = 0;
  int64_t mlp = 0;
  int64_t experts = 0;
};

// The scratch memory of the Attention or the Recurrence that each kind of layer has.
int64_t CacheKernelFloats(const DecoderConfig& config, const PassLimits& pass,
                          int64_t num_processors) {
  const int64_t num_rows = pass.num_rows, num_heads = config.first_attention().num_heads;
  int64_t num_floats = 0;
  const SlidingWindow window = config.sliding_window();
  std::vector<std::pair<LayerShape, bool>> counted = {{}};
  for (int layer = 0; layer < config.num_layers(); ++layer) {
    const LayerShape shape = config.layers[layer].shape();
    if (std::ranges::count(counted, std::pair(shape, window.Contains(layer))) > 0) continue;
    counted.emplace_back(shape, window.Contains(layer));
    // Each row has its places in index lists.
    num_floats += num_rows * 128;
    if (shape.is_recurrent()) {
      // A row's queries, keys and values after the convolution, and its gates, all with padding.
      const RecurrentShape& state = shape.recurrent;
      const int num_queries_and_keys = 2 * state.num_key_heads();
      num_floats += num_rows * 128 * num_queries_and_keys * CeilDiv(state.key_dim, 128) +
                    num_rows * state.num_heads * (state.value_dim + 64);
      continue;
    }
    // Attention has the page tables and each row's RoPE angles. It leaves partial results: two for
    // each row, and 640 heads for each multiprocessor.
    num_floats += pass.num_pages + num_rows * 2 * shape.head_dim +
                  (2 * num_rows * num_heads + 640 * num_processors) * (shape.head_dim + 2);
    // FlashInfer's kernel may need a 16-bit copy of a row's queries and of its results.
    num_floats += num_rows * num_heads * shape.head_dim;
  }
  return num_floats;
}

// An upper bound on what Model::Reserve() takes on a device.
int64_t ActivationBytes(const WorkerOptions& options, const StoredModel& model,
                        int64_t num_processors) {
  const DecoderConfig& config = model.config;
  const PassLimits pass =
      options.engine.LargestPass({.max_context = config.max_context}, options.page_size);
  const WidestActivations widest(config);
  const int64_t hidden = config.hidden_size;
  // A back end expects a product with every matrix, even with the table of per-layer embeddings.
  const int64_t widest_input =
      std::max({hidden, widest.mixed, widest.mlp, config.stream_size() - hidden});
  // Each row has its activations, and a product's converted input. All count as f32, although
  // the wide ones take half of that with bf16 or quantised weights.
  const int64_t row_floats = config.stream_size() + hidden + widest.projected + widest.mixed +
                             2 * widest.mlp + widest.experts + widest_input;
  const int64_t num_floats =
      pass.num_rows * row_floats + CacheKernelFloats(config, pass, num_processors) +
      pass.num_sequences * (hidden + config.vocab_size) + Model::kMaxEmbeddedTokens * hidden;
  // A product with quantised weights may be split among blocks, which leave partial sums.
  return num_floats * sizeof(float) + (model.is_quantized ? num_processors * (128 << 10) : 0);
}

int64_t ActivationBytes(const WorkerOptions& options, const StoredModel& model,
                        const StoredModel* draft, const DeviceMemoryUse& use) {
  return ActivationBytes(options, model, use.num_processors) +
         (draft ? ActivationBytes(options, *draft, use.num_processors) : 0);
}

}  // namespace

int64_t SpareBytes(const MemoryLimit& limit, const DeviceMemoryUse& use) {
  const int64_t allowed =
      limit.size_bytes.value_or(limit.share.value_or(1) * static_cast<double>(use.total));
  return std::max<int64_t>(0, std::min(allowed - use.ours, use.free - kDriverBytes));
}

DeviceMemoryUse FullestDevice(const MemoryLimit& limit, std::span<Backend* const> ranks) {
  std::vector<DeviceMemoryUse> uses;
  for (Backend* rank : ranks) uses.push_back(rank->accelerator()->memory());
  return std::ranges::min(uses, {},
                          [&](const DeviceMemoryUse& use) { return SpareBytes(limit, use); });
}

ModelSplit SplitToFit(const WorkerOptions& options, const StoredModel& model,
                      const StoredModel* draft, DeviceMemoryUse use) {
  const DecoderConfig& config = model.config;
  const int num_layers = config.num_layers();
  const int64_t draft_page_bytes = draft ? PoolGeometry(options, draft->config).PageBytes() : 0;
  use.free -= (num_layers + (draft ? draft->config.num_layers() : 0)) * kRoundingBytesPerLayer;
  const int64_t spare_bytes = SpareBytes(options.gpu_memory, use) -
                              ActivationBytes(options, model, draft, use) -
                              (draft ? draft->sizes.total_bytes() : 0);

  const int num_tokens = options.engine.max_context > 0
                             ? options.engine.max_context
                             : std::min(config.max_context, kDefaultSplitTokens);
  const KvGeometry geometry = PoolGeometry(options, config);
  const int64_t num_least_pages = CeilDiv(num_tokens, options.page_size) + geometry.PagesPerState();
  // The flag is for the pool of all ranks, and `model` may be one of them.
  std::optional<int64_t> given = options.kv_memory_bytes;
  if (given) *given /= config.rank.count;
  const auto fits = [&](const ModelSplit& split) {
    if (!config.CanSplitAt(split.num_host_layers)) return false;
    const PageSize page(geometry, draft_page_bytes, split.num_host_layers);
    const PoolRoom room(
        config.vocab_size, draft != nullptr,
        spare_bytes - model.sizes.BytesBeyond(split.num_host_layers, split.num_host_expert_layers));
    int64_t num_pages = given ? std::max<int64_t>(1, *given / page.size_bytes) : num_least_pages;
    // A large --kv-memory is no reason to split a model that would fit. SizeKvPool() refuses it.
    if (!split.uses_host()) num_pages = std::min(num_pages, num_least_pages);
    return num_pages * page.device_bytes <= (given ? room.max_bytes : room.default_bytes);
  };
  ModelSplit split;
  for (int layer = 0; layer < num_layers && !fits(split); ++layer) {
    if (model.sizes.expert_bytes[layer] > 0) split.num_host_expert_layers = layer + 1;
  }
  while (split.num_host_layers < num_layers && !fits(split)) ++split.num_host_layers;
  return split;
}

StepBudget BudgetOnDevice(const WorkerOptions& options, const StoredModel& model,
                          const StoredModel* draft, const DeviceMemoryUse& use) {
  WorkerOptions large = options;
  StepBudget& budget = large.engine.budget;
  if (options.is_prefill_chunk_auto) budget.prefill_chunk = WorkerOptions::kGpuPrefillChunk;
  // The contiguous layouts reserve addresses for each sequence of a batch.
  if (options.is_max_batch_auto && options.kv_layout == KvLayout::kPaged) {
    budget.max_batch = WorkerOptions::kGpuMaxBatch;
  }
  const int64_t spare_bytes = SpareBytes(options.gpu_memory, use) - model.sizes.total_bytes() -
                              (draft ? draft->sizes.total_bytes() : 0) -
                              options.kv_memory_bytes.value_or(0) / model.config.rank.count;
  const bool has_room = ActivationBytes(large, model, draft, use) <= spare_bytes / 8 &&
                        !SplitToFit(large, model, draft, use).uses_host();
  return has_room ? budget : options.engine.budget;
}

int64_t ResidentWeightBytes(const WorkerOptions& options, const ModelInfo& model,
                            const ModelInfo* draft) {
  if (!options.offload_dir.empty()) return 0;
  int64_t size_bytes = 0;
  for (const ModelInfo* each : {&model, draft}) {
    if (!each) continue;
    size_bytes += each->weight_bytes;
    for (const Placement& part : each->placement) {
      if (part.is_accelerator) size_bytes -= part.weight_bytes;
    }
  }
  return size_bytes;
}

absl::StatusOr<PoolSize> SizeKvPool(const WorkerOptions& options, const ModelInfo& model,
                                    const ModelInfo* draft,
                                    const std::optional<DeviceMemoryUse>& device) {
  const KvGeometry geometry = PoolGeometry(options, model);
  const PageSize page(geometry, draft ? PoolGeometry(options, *draft).PageBytes() : 0,
                      device ? model.split.num_host_layers : model.num_layers,
                      model.split.num_ranks());
  const std::optional<int64_t> given = options.kv_memory_bytes;
  const int num_state_pages = geometry.PagesPerState();
  const int64_t num_full_batch_pages =
      options.engine.budget.max_batch *
      (CeilDiv(model.max_context, options.page_size) + num_state_pages);
  int64_t num_pages = std::min(given ? *given / page.size_bytes : num_full_batch_pages, kMaxPages);
  if (!given && page.host_bytes > 0) {
    // A quarter leaves room for a second worker on the machine, and for all else that they need.
    const int64_t spare_bytes =
        options.resources.memory_bytes - ResidentWeightBytes(options, model, draft);
    num_pages = std::min(num_pages, spare_bytes / 4 / page.host_bytes);
  }
  if (num_state_pages > 0 && num_pages <= num_state_pages) {
    return InvalidArgument(
        "the KV pool needs at least ", FormatBytes((num_state_pages + 1) * page.size_bytes),
        ", for one sequence's recurrent state and one page; raise --kv-memory or the memory limit");
  }
  if (num_pages <= 0) {
    return InvalidArgument("the KV pool holds no page of ", FormatBytes(page.size_bytes),
                           "; raise --kv-memory or the memory limit");
  }
  if (device) {
    const PoolRoom room(model.vocab_size, draft != nullptr,
                        SpareBytes(options.gpu_memory, *device));
    // Pages, and states or window pages, each have enough ids to fill the pool by themselves.
    const bool has_two_kinds = num_state_pages > 0 || geometry.window.size > 0 ||
                               (draft && draft->sliding_window.size > 0);
    const int64_t page_bytes =
        page.device_bytes * (has_two_kinds && !device->has_virtual_memory ? 2 : 1);
    if (!given) num_pages = std::min(num_pages, room.default_bytes / page_bytes);
    if (num_pages <= num_state_pages || num_pages * page_bytes > room.max_bytes) {
      return InvalidArgument(
          "the weights and activations take ", FormatBytes(device->ours), ", which leaves ",
          FormatBytes(room.max_bytes),
          " of the GPU's memory, or of --gpu-memory, for the KV pool; lower "
          "--kv-memory, --max-batch, --weights or --gpu-layers, or raise --tensor-parallel");
    }
  }
  return PoolSize{static_cast<int>(num_pages), num_pages * page.size_bytes,
                  num_pages * page.device_bytes};
}

}  // namespace kvrelay
