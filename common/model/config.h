// The description of a decoder, whatever its architecture.
#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "common/base/token.h"
#include "common/model/rope.h"
#include "kernels/expert_mixer.h"
#include "kernels/ops.h"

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
  // Name prefixes of tensors that serve inputs other than text.
  std::vector<std::string> other_towers;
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

  int query_size() const { return num_heads * head_dim; }
  int key_size() const { return num_kv_heads * head_dim; }
  int qkv_size() const { return query_size() + 2 * key_size(); }
};

struct FeedForwardConfig {
  int size = 0;  // The width between its two projections.
  Activation activation = Activation::kSilu;
  bool is_gated = false;
  bool has_bias = false;
  // With experts, the layer has that many such MLPs, which are gated. If they have biases, so has
  // the router. The layer's block must be serial.
  Routing routing = {};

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
};

struct DecoderConfig {
  std::string model_type;
  ModuleNames names;

  int vocab_size = 0;
  int hidden_size = 0;
  int max_context = 0;
  NormConfig norm;
  std::vector<LayerConfig> layers;  // Never empty.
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

  int num_layers() const { return static_cast<int>(layers.size()); }
};

// Refuses a config.json that ReadDecoderConfig() would refuse, and logs nothing.
absl::Status CheckArchitecture(const std::filesystem::path& folder);

// Reads a folder's config.json, and its generation_config.json if it has one.
absl::StatusOr<DecoderConfig> ReadDecoderConfig(const std::filesystem::path& folder);

}  // namespace kvrelay
