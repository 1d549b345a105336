// The interface through which the rest of a worker runs a model.
#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>

#include <algorithm>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "common/base/token.h"
#include "common/format/fingerprint.h"
#include "common/model/batch.h"
#include "kernels/attention_spec.h"
#include "kernels/kv_store.h"
#include "kernels/sampler.h"

namespace kvrelay {

class Backend;

// Spreads a model over more back ends than its own, in one of two ways. The default is no split.
struct ModelSplit {
  // The first layers may be on the host. The others and the head stay on the model's own back end.
  Backend* host = nullptr;  // It computes in host memory, and must outlive the model.
  int num_host_layers = 0;
  // The experts of this many first layers are on the host, even if the rest of their layer is not.
  int num_host_expert_layers = 0;
  // Or every layer is cut among ranks, of which the model's own back end is the first. These are
  // accelerators of the same kind, and must outlive the model.
  std::vector<Backend*> other_ranks = {};

  int num_ranks() const { return 1 + static_cast<int>(other_ranks.size()); }
  // The back ends of all ranks.
  std::vector<Backend*> RanksFrom(Backend& first) const {
    std::vector<Backend*> ranks = other_ranks;
    ranks.insert(ranks.begin(), &first);
    return ranks;
  }
  bool has_stray_experts() const { return num_host_expert_layers > num_host_layers; }
  bool uses_host() const { return num_host_layers > 0 || has_stray_experts(); }
};

// Consecutive layers that run on one back end, or on all ranks. The host's weights may also, or
// only, be the experts of other layers.
struct Placement {
  std::string device;
  bool is_accelerator = false;
  int first_layer = 0;
  int num_layers = 0;
  int64_t weight_bytes = 0;  // Includes the embedding tables and the head, where they are.
};

// LongRoPE has two sets of factors. ModelInfo::attention has the short ones, and this the long
// ones.
struct LongRopeInfo {
  int original_context = 0;  // A sequence that is longer than this uses the long factors.
  AttentionSpec attention;   // Its frequencies are those of the long factors.
  // The value of Fingerprint::rope for KV that was computed with each set.
  std::string short_rope;
  std::string long_rope;
};

// What the rest of a worker needs to know about a model.
struct ModelInfo {
  static constexpr int kNoOriginalContext = std::numeric_limits<int>::max();

  std::string architecture;  // The model_type of config.json.
  int vocab_size = 0;        // The number of logits in a row. The tokenizer may know fewer ids.
  int max_context = 0;
  int num_layers = 0;
  // These three are those of the first layer that has attention.
  int num_heads = 0;
  int num_kv_heads = 0;
  int head_dim = 0;
  int hidden_size = 0;
  AttentionSpec attention;
  int64_t num_parameters = 0;
  int64_t weight_bytes = 0;       // As the back ends hold the weights.
  std::vector<Token> eos_tokens;  // From both config.json and generation_config.json.
  Fingerprint fingerprint;
  double load_seconds = 0;
  std::vector<Placement> placement;  // In the order of the layers.
  ModelSplit split;                  // The model's KvStore must be split in the same way.
  std::optional<LongRopeInfo> long_rope;
  // What each layer keeps. It may be empty if all have `num_kv_heads` of `head_dim`.
  std::vector<LayerShape> layer_shapes = {};
  // Whether a layer needs nothing of earlier layers but the residual stream, and keeps nothing but
  // pages. Only then can workers share a prompt.
  bool can_share_prompts = true;
  // False if the layers look up each token's id, which an input that is an embedding does not have.
  // Batch::SetEmbedding() must not be used then.
  bool takes_embeddings = true;
  SlidingWindow sliding_window = {};

  int original_context() const {
    return long_rope ? long_rope->original_context : kNoOriginalContext;
  }

  // The spec by which an edit rotates the keys of a sequence.
  const AttentionSpec& AttentionWith(bool has_long_factors) const {
    return has_long_factors ? long_rope->attention : attention;
  }

  // A model without RoPE adds a learned embedding of each position to its input, so an edit cannot
  // move a token's KV to another position.
  bool has_rope() const { return attention.ropes[0].size() > 0; }

  // Whether it has recurrent layers beside those with attention.
  bool is_hybrid() const { return std::ranges::any_of(layer_shapes, &LayerShape::is_recurrent); }

  KvGeometry Geometry(int page_size, DType dtype) const {
    KvGeometry geometry{num_layers, num_kv_heads, head_dim, page_size, dtype};
    if (!layer_shapes.empty()) geometry.SetLayers(layer_shapes);
    geometry.window = sliding_window;
    return geometry;
  }
};

// The fingerprint that KV carries when it is stored or sent. With LongRoPE it also says which
// factors each sequence was computed with. Otherwise it is the model's own.
Fingerprint FingerprintOfKv(const ModelInfo& model, const std::vector<bool>& has_long_factors);

// The inverse of FingerprintOfKv(): whether each sequence has the long factors, or nullopt if the
// KV is another model's. `ends` has one past each sequence's last position. If the fingerprint is
// absent or is the model's own, those lengths decide, as they do in transformers.
std::optional<std::vector<bool>> FactorsOfKv(const ModelInfo& model,
                                             const std::optional<Fingerprint>& fingerprint,
                                             std::span<const int> ends);

// A causal language model. Not thread-safe, except for info(). If the device fails or lacks memory,
// a method throws as a Backend does.
class Model {
 public:
  // Embed() may allocate for more tokens than this, even after Reserve().
  static constexpr size_t kMaxEmbeddedTokens = 256;

  virtual ~Model() = default;

  virtual const ModelInfo& info() const = 0;

  // Allocates all the memory for passes within `limits`. No later batch may be larger.
  virtual void Reserve(const PassLimits& /*limits*/) {}

  // Fails if the model's back ends do not work together. Call it before any page of `store` is in
  // use, and before CaptureGraphs().
  virtual absl::Status Check(KvStore& /*store*/) { return absl::OkStatus(); }

  // Captures graphs of decode steps over `store`, so that a GPU runs each with a single launch.
  // It does nothing unless Reserve() has been called.
  virtual void CaptureGraphs(KvStore& /*store*/) {}

  // Writes the KV of the batch's tokens to `store`, calls `on_layer_stored` as soon as each layer's
  // KV can be gathered, and returns when the device is done. The result is the logits
  // [batch.logit_rows().size(), vocab_size] in device memory, valid until the next call. Work that
  // only unwanted logits would need is skipped. Only the batch's layers are run.
  virtual Rows Forward(const Batch& batch, KvStore& store,
                       absl::FunctionRef<void(int layer)> on_layer_stored) = 0;

  // Forward() for a batch with all layers, which may return while the device still works. The
  // logits are for the model's sampler, whose results, like Finish(), show that the pass has ended.
  // `batch` may change, and the next pass may be started, as soon as this returns.
  virtual Rows StartForward(const Batch& batch, KvStore& store) {
    return Forward(batch, store, [](int) {});
  }
  // Waits for the passes that have been started.
  virtual void Finish() {}

  // A sampler for the logits where they are. The default suits a model in host memory.
  virtual std::unique_ptr<Sampler> CreateSampler();

  // The logits in host memory, valid until the next call of any method.
  virtual std::span<const float> Download(Rows logits);

  // The input embeddings [tokens.size(), hidden_size], as Batch::SetEmbedding() takes them: scaled,
  // if the model scales them. Valid until the next call of any method.
  virtual std::span<const float> Embed(std::span<const Token> tokens) = 0;
};

}  // namespace kvrelay
