#pragma once

#include <absl/functional/function_ref.h>

#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/token.h"
#include "common/format/fingerprint.h"
#include "common/model/batch.h"
#include "common/model/split.h"
#include "kernels/backend.h"

namespace kvrelay {

// Consecutive layers on one back end.
struct Placement {
  std::string device;
  bool is_accelerator = false;
  int first_layer = 0;
  int num_layers = 0;
  int64_t weight_bytes = 0;  // with the tables, where it has them
};

// What a model with LongRoPE has besides its short factors, which are in ModelInfo::attention.
struct LongRopeInfo {
  int original_context = 0;  // a longer sequence takes the long factors
  AttentionSpec attention;   // with the long factors as its frequencies
  // Fingerprint::rope, for KV that was computed with each set.
  std::string short_rope;
  std::string long_rope;
};

// What the rest of a worker needs to know of a model.
struct ModelInfo {
  static constexpr int kNoOriginalContext = std::numeric_limits<int>::max();

  std::string architecture;  // config.json's model_type
  int vocab_size = 0;        // logits in a row; the tokenizer may know fewer ids
  int max_context = 0;
  int num_layers = 0;
  int num_heads = 0;
  int num_kv_heads = 0;
  int head_dim = 0;
  int hidden_size = 0;
  AttentionSpec attention;
  int64_t num_parameters = 0;
  int64_t weight_bytes = 0;       // as held by the back end
  std::vector<Token> eos_tokens;  // those of config.json and of generation_config.json
  Fingerprint fingerprint;
  double load_seconds = 0;
  std::vector<Placement> placement;  // in the order of the layers
  LayerSplit split;                  // its KvStore must be made for this
  std::optional<LongRopeInfo> long_rope;

  int original_context() const {
    return long_rope ? long_rope->original_context : kNoOriginalContext;
  }
  // For turning the keys of a sequence.
  const AttentionSpec& AttentionWith(bool has_long_factors) const {
    return has_long_factors ? long_rope->attention : attention;
  }

  // If not, each of max_context positions has a learned embedding, which no edit can take out
  // again.
  bool has_rope() const { return attention.ropes[0].size() > 0; }

  KvGeometry Geometry(int page_size, DType dtype) const {
    return {num_layers, num_kv_heads, head_dim, page_size, dtype};
  }
};

// The fingerprint that KV carries when it is stored or sent. With LongRoPE it says which factors
// each sequence was computed with; otherwise it is the model's own.
Fingerprint FingerprintOfKv(const ModelInfo& model, const std::vector<bool>& has_long_factors);

// The reverse: whether each sequence has long factors, or nothing if the KV is another model's.
// `ends` has one past each sequence's last position. Where the fingerprint is absent or the model's
// own, those decide, as they do in transformers.
std::optional<std::vector<bool>> FactorsOfKv(const ModelInfo& model,
                                             const std::optional<Fingerprint>& fingerprint,
                                             std::span<const int> ends);

// A causal language model. Not thread-safe, except for info().
class Model {
 public:
  virtual ~Model() = default;

  virtual const ModelInfo& info() const = 0;

  // For a device on which a pass should neither allocate nor launch op by op. Reserve() takes all
  // the memory for passes within `limits`; no batch may then be larger. After it, Record() makes
  // decode steps over `store` quicker. Both throw as a Backend does.
  virtual void Reserve(const PassLimits& /*limits*/) {}
  virtual void Record(KvStore& /*store*/) {}

  // Writes the KV of the batch's tokens to `store`, calling `on_layer_stored` as soon as each
  // layer's can be gathered, and returns when the device is done. The result is the logits
  // [batch.logit_rows().size(), vocab_size] in device memory, valid until the next call. Work that
  // only unwanted logits would need is skipped.
  virtual Rows Forward(const Batch& batch, KvStore& store,
                       absl::FunctionRef<void(int layer)> on_layer_stored) = 0;

  // Two ways to use those logits. The defaults suit a model on the host.
  virtual std::unique_ptr<Sampler> CreateSampler();
  // Valid until the next call of any method.
  virtual std::span<const float> Download(Rows logits);

  // The input embeddings [tokens.size(), hidden_size], as Batch::SetEmbedding() takes them: scaled,
  // if the model scales them. Valid until the next call of any method. For more tokens than this,
  // it may allocate even after Reserve().
  static constexpr size_t kMaxEmbeddedTokens = 256;
  virtual std::span<const float> Embed(std::span<const Token> tokens) = 0;
};

}  // namespace kvrelay
