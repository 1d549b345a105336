// The description of a decoder, whatever its architecture.
#pragma once

#include <absl/status/statusor.h>

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "common/base/model_files.h"
#include "common/base/token.h"
#include "common/model/rope.h"
#include "kernels/expert_mixer.h"
#include "kernels/layer_shape.h"
#include "kernels/ops.h"
#include "kernels/shard.h"

namespace kvrelay {

// What a checkpoint calls each module. A module's tensors are "<name>.weight" and "<name>.bias".
struct ModuleNames {
  std::vector<std::string> optional_prefixes;  // The first that matches a name is removed.
  // Other spellings of parts of a name, each with the one that is used here.
  std::vector<std::pair<std::string, std::string>> aliases;
  std::string token_embedding;
  std::string position_embedding;
  std::string final_norm;
  std::string head = "lm_head";

  // A layer's modules are "<layers>.<index>.<name>".
  std::string layers;
  std::string attention_norm;
  std::vector<std::string> qkv;  // Three modules, or one that stacks them.
  std::string query_norm;
  std::string key_norm;
  std::string attention_out;
  std::string attention_out_norm;
  std::string mlp_norm;
  std::vector<std::string> mlp_in;  // The gate, if there is one, comes first.
  std::string mlp_out;
  std::string mlp_out_norm;
  bool transposed = false;  // Whether a layer's matrices are stored as [inputs, outputs].
  // Whether an expert's matrices are stored that way, and its gate and up projections as one, whose
  // outputs alternate between them.
  bool interleaved_experts = false;

  // Name suffixes of tensors that are not weights, but that older versions of transformers saved.
  std::vector<std::string> buffers;
  // Name prefixes of tensors that are not loaded, such as those that serve inputs other than text.
  std::vector<std::string> skipped;
};

// What all the norms of a model have in common.
struct NormConfig {
  NormKind kind = NormKind::kRms;  // A layer norm also has a bias.
  double epsilon = 0;
  float offset = 0;  // Added to the stored weights.
};

// Whether each query head and key head is normalised.
enum class HeadNorm {
  kNone,
  kShared,    // All heads share one set of weights.
  kPerHead,   // Head i has the module "<name>.<i>", which has no bias.
  kAllHeads,  // One norm spans all query heads, and another all key heads.
};

struct AttentionConfig {
  int num_heads = 0;
  int num_kv_heads = 0;
  int head_dim = 0;
  int window = 0;      // How many of the latest tokens a token attends to, or 0 for all.
  int rope_index = 0;  // Into DecoderConfig::ropes, unless that is empty.
  HeadNorm qk_norm = HeadNorm::kNone;
  bool qkv_bias = false;
  bool out_bias = false;
  bool has_sinks = false;    // See AttentionSpec::sinks.
  bool scale_scores = true;  // Whether scores are divided by sqrt(score_dim).
  double score_dim = 0;      // 0 stands for head_dim.
  double score_cap = 0;      // The soft cap on scores, or 0 for none.
  // Whether the query projection also gives each head a gate, by whose sigmoid its result is
  // multiplied.
  bool is_gated = false;
  bool normalizes_values = false;  // By an RMS norm of each head, which has no weights.
  bool values_from_keys = false;   // Whether that norm reads the key projection. Needs the norm.
  // If set, the layer has only queries, and attends to the keys and values of this earlier layer.
  std::optional<int> kv_source = std::nullopt;

  int query_size() const { return num_heads * head_dim; }
  int key_size() const { return num_kv_heads * head_dim; }
  int qkv_size() const { return query_size() + 2 * key_size(); }
  // The outputs of the first projection.
  int projected_size() const {
    const int num_kv_parts = kv_source ? 0 : values_from_keys ? 1 : 2;
    return (is_gated ? 2 : 1) * query_size() + num_kv_parts * key_size();
  }
};

// A Gated DeltaNet, which kernels/recurrence.h describes.
struct DeltaNetConfig {
  int num_key_heads = 0;
  int num_heads = 0;
  int key_dim = 0;
  int value_dim = 0;
  int conv_width = 0;  // In tokens.

  int value_size() const { return num_heads * value_dim; }
  int num_channels() const { return 2 * num_key_heads * key_dim + value_size(); }
  // The outputs of the first projection: the channels, the result's gates, and two for each head.
  int projected_size() const { return num_channels() + value_size() + 2 * num_heads; }
  RecurrentShape shape() const {
    return {num_heads, key_dim, value_dim, conv_width - 1, num_channels()};
  }
};

// How a dense MLP that every token goes through joins a layer's experts.
enum class SharedMlp {
  kNone,
  kGated,  // Qwen's: it reads the experts' input, and one sigmoid of that input gates its result.
  // Gemma's: the MLP, the router and the experts each read the stream through a norm of their own,
  // and both results pass through one. Each expert also has a learned factor.
  kNormalized,
};

struct FeedForwardConfig {
  int size = 0;  // The width between its two projections.
  Activation activation = Activation::kSilu;
  bool is_gated = false;
  bool has_bias = false;
  // With experts, the layer has that many such MLPs, which are gated. If they have biases, so has
  // the router. The layer's block must be kSerial or kSandwich.
  Routing routing = {};
  SharedMlp shared = SharedMlp::kNone;
  int shared_size = 0;

  bool has_experts() const { return routing.num_experts > 0; }
};

// How a layer's two branches, attention and feed-forward, join the residual stream.
enum class Block {
  kSerial,    // Each reads the stream through a norm, and adds to it before the next reads.
  kParallel,  // Both read the layer's input, through the same norm.
  kSandwich,  // Like kSerial, but each result passes through another norm before it is added.
  kPostNorm,  // Like kSandwich, but each reads the stream as it is.
};

struct LayerConfig {
  Block block = Block::kSerial;
  AttentionConfig attention;
  FeedForwardConfig feed_forward;
  std::optional<DeltaNetConfig> delta_net = std::nullopt;  // If set, it replaces the attention.
  bool has_scalar = false;  // Whether the layer ends by multiplying the stream by a learned number.

  // What the layer keeps from token to token.
  LayerShape shape() const {
    if (delta_net) return {.recurrent = delta_net->shape()};
    return attention.kv_source ? LayerShape()
                               : LayerShape{attention.num_kv_heads, attention.head_dim};
  }
};

// Gemma 4's per-layer embeddings, which give each layer a small input of its own for each token.
struct LayerInputsConfig {
  int size = 0;  // Of one layer's input, or 0 if the model has none.
  int vocab_size = 0;
};

struct DecoderConfig {
  std::string model_type;
  ModuleNames names;

  int vocab_size = 0;
  int hidden_size = 0;
  int max_context = 0;
  NormConfig norm;
  std::vector<LayerConfig> layers;  // At least one has attention.
  LayerInputsConfig layer_inputs;
  // Most models have one RoPE, and some have a second for certain layers. A model with none
  // has a learned embedding for each of its max_context positions.
  std::vector<Rope> ropes;
  QueryScaling query_scaling;

  // Constant factors. The first also applies to embeddings that the caller gives.
  double input_scale = 1;     // Of the first layer's input.
  double residual_scale = 1;  // Of each branch's output.
  double logit_scale = 1;

  bool scale_embeddings = false;  // Whether they are multiplied by sqrt(hidden_size).
  bool tied_head = false;         // Whether the head uses the weights of the token embedding.
  bool head_bias = false;
  double logit_cap = 0;  // The soft cap on logits, or 0 for none.
  std::vector<Token> eos_tokens;
  Token bos_token = kNoToken;  // Only calibration uses it: prompts get theirs from the tokenizer.

  // In tensor parallelism each rank has a decoder, whose layers have only its shard of the heads
  // and of the MLPs' widths. The first rank alone has the embedding tables and the head.
  Shard rank = {};

  int num_layers() const { return static_cast<int>(layers.size()); }
  // The width of the stream that passes from layer to layer. Each row holds the residual stream,
  // and then every layer's own input.
  int stream_size() const { return hidden_size + num_layers() * layer_inputs.size; }

  std::vector<LayerShape> LayerShapes() const;
  // The layers whose pages can be freed behind a window, and the largest of their windows. A hybrid
  // has none, because its prefix hits end at snapshots.
  SlidingWindow sliding_window() const;
  bool is_hybrid() const;
  // The attention of the first layer that has any.
  const AttentionConfig& first_attention() const;
  // Whether the layers from `layer` on read no KV of earlier ones, and so can run on another
  // device.
  bool CanSplitAt(int layer) const;
  // The config of one rank of this model. CheckCuts() says whether the model can be cut that way.
  DecoderConfig OfRank(Shard shard) const;
};

// Refuses a config.json that OpenModel() would refuse, and logs nothing.
absl::Status CheckArchitecture(const ModelFiles& files);

// Reads a model's config.json, and its generation_config.json if it has one.
absl::StatusOr<DecoderConfig> ReadDecoderConfig(const ModelFiles& files);

}  // namespace kvrelay
