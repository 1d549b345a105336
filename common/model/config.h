// The description of a decoder, whatever its architecture.
#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "common/base/token.h"
#include "common/model/rope.h"
#include "kernels/backend.h"

namespace kvrelay {

// What a checkpoint calls each module. A module's tensors are "<name>.weight" and "<name>.bias".
struct ModuleNames {
  std::vector<std::string> optional_prefixes;  // the first that begins a name is no part of it
  std::string token_embedding;
  std::string position_embedding;
  std::string final_norm;
  std::string head = "lm_head";

  // A layer's modules are "<layers>.<index>.<name>".
  std::string layers;
  std::string attention_norm;
  std::vector<std::string> qkv;  // three modules, or one that stacks them
  std::string query_norm;
  std::string key_norm;
  std::string attention_out;
  std::string attention_out_norm;
  std::string mlp_norm;
  std::vector<std::string> mlp_in;  // the gate, if there is one, comes first
  std::string mlp_out;
  std::string mlp_out_norm;
  bool transposed = false;  // a layer's matrices are stored as [inputs, outputs]

  // The endings of tensors that are no weights, but that older versions of transformers saved.
  std::vector<std::string> buffers;
  // The beginnings of tensors that serve other inputs than text.
  std::vector<std::string> other_towers;
};

// How a layer's two branches, attention and the MLP, join the residual stream.
enum class Block {
  kSerial,    // each reads the stream through a norm, and adds to it in turn
  kParallel,  // both read the layer's input, through the same norm
  kSandwich,  // as kSerial, and each result passes another norm before it is added
};

// The norm of each query head and key head.
enum class HeadNorm {
  kNone,
  kShared,
  kPerHead,  // head i has the module "<name>.<i>", which has no bias
};

struct DecoderConfig {
  std::string model_type;
  ModuleNames names;

  int vocab_size = 0;
  int hidden_size = 0;
  int mlp_size = 0;
  int num_layers = 0;
  int num_heads = 0;
  int num_kv_heads = 0;
  int head_dim = 0;
  int max_context = 0;

  NormKind norm = NormKind::kRms;  // layer norms have a bias
  double norm_epsilon = 0;
  float norm_offset = 0;  // added to every norm's weights
  Block block = Block::kSerial;
  Activation activation = Activation::kSilu;
  bool gated_mlp = false;
  HeadNorm qk_norm = HeadNorm::kNone;
  bool qkv_bias = false;
  bool attention_out_bias = false;
  bool mlp_bias = false;
  bool head_bias = false;
  bool tied_head = false;
  bool scale_embeddings = false;  // by sqrt(hidden_size)
  bool scale_scores = true;       // by 1 / sqrt(score_dim)
  double score_dim = 0;           // 0 means head_dim
  double score_cap = 0;           // soft caps, or 0 for none
  double logit_cap = 0;

  std::optional<Rope> rope;         // without it, each of max_context positions has an embedding
  std::optional<Rope> window_rope;  // replaces it in the layers that have a window
  std::vector<int> windows;         // [num_layers] the tokens that a token sees, or 0 for all
  std::vector<Token> eos_tokens;

  int query_size() const { return num_heads * head_dim; }
  int key_size() const { return num_kv_heads * head_dim; }
};

// Refuses a config.json that ReadDecoderConfig() would refuse, and logs nothing.
absl::Status CheckArchitecture(const std::filesystem::path& folder);

// Reads a folder's config.json, and its generation_config.json if it has one.
absl::StatusOr<DecoderConfig> ReadDecoderConfig(const std::filesystem::path& folder);

}  // namespace kvrelay
