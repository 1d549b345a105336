// Reads the settings that Llama and its many relatives share. The other files here add what each
// has of its own.
#pragma once

#include <absl/functional/function_ref.h>

#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "common/model/config.h"
#include "common/model/settings.h"

namespace kvrelay {

// These are far above any real model's sizes, and low enough that their products fit an int.
inline constexpr int kMaxLayers = 4096;
inline constexpr int kMaxHeads = 4096;
inline constexpr int kMaxHeadDim = 4096;

inline constexpr int kUsualWindow = 4096;

// The defaults of one of Llama's relatives, and how it spells its keys.
struct LlamaFamily {
  int vocab_size = 0;
  int hidden_size = 4096;
  int mlp_size = 0;
  int num_layers = 32;
  int num_heads = 32;
  // If either of these two is 0, its default is derived from the other settings.
  int num_kv_heads = 0;
  int head_dim = 0;
  int max_positions = 0;
  std::string_view epsilon_key = "rms_norm_eps";
  double epsilon = 1e-6;
  std::string_view activation_key = "hidden_act";
  std::string_view activation = "silu";
  bool gelu_means_tanh = false;
  bool tied_head = false;
  RopeDialect rope;  // Its sizes are filled in from the settings.
};

// A decoder with Llama's names, whose layers are all alike and have no biases and no window.
DecoderConfig ReadLlamaRelative(Settings& settings, const LlamaFamily& family);

Activation ReadActivation(Settings& settings, std::string_view key, std::string_view fallback);

// Reads attention_bias, which gives a bias to all four projections of attention.
void ReadAttentionBias(Settings& settings, DecoderConfig& config, bool by_default = false);

// Reads sliding_window. Null means no window, which is 0; an absent key means the default window.
int ReadWindow(Settings& settings, int default_window = kUsualWindow);

// For a family that ignores layer_types: gives sliding_window, if it is set, to every layer.
void ReadUniformWindow(Settings& settings, DecoderConfig& config);

// Gives `window` to the layers that layer_types marks as sliding or, if that key is absent, to
// those for which `slides` is true. If the model has a second RoPE, those layers use it.
void AssignWindows(Settings& settings, int window, absl::FunctionRef<bool(int layer)> slides,
                   DecoderConfig& config);

// The same for a family in which, by default, all but the last of every `period` layers slide.
void AssignPeriodicWindows(Settings& settings, int period, DecoderConfig& config,
                           int default_window = kUsualWindow);

// Reads the number of experts, under either of its names, and num_experts_per_tok.
Routing ReadRouting(Settings& settings, int default_num_experts, int default_num_active);

// Gives `routing` to every layer.
void UseExperts(const Routing& routing, DecoderConfig& config);

// Of a multimodal model, only the text tower is loaded. This returns its settings, whose model_type
// must be one of `types`.
Settings TextSettings(Settings& settings, std::initializer_list<std::string_view> types);

// Completes the tower that was read from `text`: it is found under every name that transformers has
// given it, and the tensors of `other_towers` are skipped.
void NameAsTextTower(Settings& text, const std::vector<std::string>& other_towers,
                     DecoderConfig& config);

}  // namespace kvrelay
