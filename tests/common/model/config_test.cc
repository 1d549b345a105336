#include "common/model/config.h"

#include <gtest/gtest.h>

#include "tests/support/files.h"
#include "tests/support/status.h"

namespace kvrelay::test {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

absl::StatusOr<DecoderConfig> Read(std::string_view model_type, std::string_view members = "",
                                   std::string_view generation_config = "") {
  const TempDir folder;
  WriteFile(folder / "config.json",
            Cat(R"({"model_type": ")", model_type, members.empty() ? "\"" : "\", ", members, "}"));
  if (!generation_config.empty()) WriteFile(folder / "generation_config.json", generation_config);
  return ReadDecoderConfig(folder.path());
}

AttentionConfig FirstAttention(std::string_view model_type, std::string_view members = "") {
  return Read(model_type, members).value().layers.front().attention;
}

std::vector<int> WindowsOf(const DecoderConfig& config) {
  std::vector<int> windows;
  for (const LayerConfig& layer : config.layers) windows.push_back(layer.attention.window);
  return windows;
}

TEST(ConfigTest, AbsentKeysTakeTheDefaultsOfTransformers) {
  const auto sizes = [](std::string_view model_type) {
    const DecoderConfig c = Read(model_type).value();
    const AttentionConfig& last = c.layers.back().attention;
    return std::vector{c.vocab_size,   c.hidden_size,  c.layers.back().feed_forward.size,
                       c.num_layers(), last.num_heads, last.num_kv_heads,
                       last.head_dim,  c.max_context,  last.window};
  };
  EXPECT_THAT(sizes("llama"), ElementsAre(32000, 4096, 11008, 32, 32, 32, 128, 2048, 0));
  EXPECT_THAT(sizes("mistral"), ElementsAre(32000, 4096, 14336, 32, 32, 8, 128, 131072, 4096));
  EXPECT_THAT(sizes("qwen2"), ElementsAre(151936, 4096, 22016, 32, 32, 32, 128, 32768, 0));
  EXPECT_THAT(sizes("gpt2"), ElementsAre(50257, 768, 3072, 12, 12, 12, 64, 1024, 0));
  EXPECT_THAT(sizes("gemma"), ElementsAre(256000, 3072, 24576, 28, 16, 16, 256, 8192, 0));
  EXPECT_THAT(sizes("gemma2"), ElementsAre(256000, 2304, 9216, 26, 8, 4, 256, 8192, 0));
  EXPECT_THAT(sizes("gemma3_text"), ElementsAre(262208, 2304, 9216, 26, 8, 4, 256, 131072, 4096));
  EXPECT_EQ(sizes("gemma3"), sizes("gemma3_text"));
  EXPECT_THAT(sizes("phi"), ElementsAre(51200, 2048, 8192, 24, 32, 32, 64, 2048, 0));
  EXPECT_THAT(sizes("phi3"), ElementsAre(32064, 3072, 8192, 32, 32, 32, 96, 4096, 0));
  EXPECT_THAT(sizes("stablelm"), ElementsAre(50304, 2560, 6912, 32, 32, 32, 80, 4096, 0));
  EXPECT_EQ(sizes("granite"), sizes("llama"));
  EXPECT_EQ(sizes("ministral"), sizes("mistral"));
  EXPECT_THAT(sizes("smollm3"), ElementsAre(128256, 2048, 11008, 36, 16, 4, 128, 32768, 0));
  EXPECT_THAT(sizes("olmo2"), ElementsAre(50304, 4096, 11008, 32, 32, 32, 128, 2048, 0));
  EXPECT_EQ(sizes("granitemoe"), sizes("llama"));
  EXPECT_THAT(sizes("mixtral"), ElementsAre(32000, 4096, 14336, 32, 32, 8, 128, 131072, 0));
  EXPECT_THAT(sizes("qwen3_moe"), ElementsAre(151936, 2048, 768, 24, 32, 4, 64, 32768, 0));
  EXPECT_EQ(sizes("olmo3"), sizes("olmo2"));
  EXPECT_THAT(sizes("qwen2_5_vl"), ElementsAre(152064, 8192, 29568, 80, 64, 8, 128, 32768, 0));
  EXPECT_THAT(sizes("qwen3_vl"), ElementsAre(151936, 4096, 22016, 32, 32, 32, 128, 128000, 0));
  EXPECT_THAT(sizes("qwen3_5"), ElementsAre(248320, 4096, 12288, 32, 16, 4, 256, 32768, 0));
  EXPECT_THAT(sizes("qwen3_5_moe"), ElementsAre(248320, 2048, 512, 40, 16, 2, 256, 32768, 0));
  EXPECT_THAT(sizes("gemma4"), ElementsAre(262144, 2304, 9216, 30, 8, 4, 512, 131072, 0));
  EXPECT_EQ(FirstAttention("qwen3", R"("hidden_size": 1024)").head_dim, 128);
}

TEST(ConfigTest, AGivenHeadDimWinsAndNullMeansDerived) {
  const std::string sizes = R"("hidden_size": 64, "num_attention_heads": 4, "head_dim": )";
  EXPECT_EQ(FirstAttention("llama", sizes + "32").head_dim, 32);
  EXPECT_EQ(FirstAttention("llama", sizes + "null").head_dim, 16);
}

TEST(ConfigTest, WindowsGoToTheLayersThatAskForThem) {
  const auto windows = [](std::string_view model_type, std::string_view members) {
    return WindowsOf(Read(model_type, Cat(R"("num_hidden_layers": 3, )", members)).value());
  };
  const std::string types =
      R"("layer_types": ["sliding_attention", "full_attention", "sliding_attention"])";
  EXPECT_THAT(windows("mistral", R"("sliding_window": 9)"), Each(9));
  EXPECT_THAT(windows("mistral", R"("sliding_window": null)"), Each(0));
  EXPECT_THAT(windows("mistral", types), ElementsAre(4096, 0, 4096));
  EXPECT_THAT(windows("qwen2", R"("sliding_window": 9, "max_window_layers": 0)"), Each(0));
  EXPECT_THAT(windows("qwen2", R"("use_sliding_window": true, "max_window_layers": 1)"),
              ElementsAre(0, 4096, 4096));
  EXPECT_THAT(windows("qwen3", types + R"(, "use_sliding_window": true, "sliding_window": 9)"),
              ElementsAre(9, 0, 9));
  EXPECT_THAT(windows("gemma2", R"("sliding_window": 9)"), ElementsAre(9, 0, 9));
  EXPECT_THAT(windows("gemma3_text", R"("sliding_window_pattern": 3)"), ElementsAre(4096, 4096, 0));
  EXPECT_THAT(WindowsOf(*Read("gemma3_text", R"("num_hidden_layers": 7, "sliding_window": 9)")),
              ElementsAre(9, 9, 9, 9, 9, 0, 9));
  // Gemma 4's last layer never slides.
  EXPECT_THAT(windows("gemma4_text", types), ElementsAre(512, 0, 0));
}

TEST(ConfigTest, BothSpellingsOfGemma4sGlobalHeadsMeanTheSame) {
  const auto shapes = [](std::string_view members) {
    return Read("gemma4_text", Cat(R"("num_hidden_layers": 2, )", members)).value().LayerShapes();
  };
  const std::string released = R"("global_head_dim": 64, "num_global_key_value_heads": 2)";
  const LayerShape windowed{4, 256};
  EXPECT_THAT(shapes(released + R"(, "attention_k_eq_v": true)"),
              ElementsAre(windowed, LayerShape{2, 64}));
  EXPECT_THAT(shapes(R"("per_layer_config": {"01": {"head_dim": 64, "num_key_value_heads": 2}})"),
              ElementsAre(windowed, LayerShape{2, 64}));
  // transformers ignores the older keys in these two cases.
  EXPECT_THAT(shapes(released), ElementsAre(windowed, LayerShape{4, 64}));
  EXPECT_THAT(shapes(released + R"(, "per_layer_config": {})"), Each(windowed));
}

TEST(ConfigTest, Gemma2HasCapsUnlessTheyAreNull) {
  const DecoderConfig config = Read("gemma2").value();
  const AttentionConfig& attention = config.layers.front().attention;
  EXPECT_THAT((std::vector{attention.score_cap, config.logit_cap, attention.score_dim}),
              ElementsAre(50, 30, 256));
  EXPECT_EQ(FirstAttention("gemma2", R"("attn_logit_softcapping": null)").score_cap, 0);
}

TEST(ConfigTest, Gemma3ScalesOnlyItsFullLayersAndNotItsContext) {
  for (const char* spelling :
       {R"("rope_scaling": {"rope_type": "linear", "factor": 8})",
        R"("rope_parameters": {"full_attention": {"rope_type": "linear", "factor": 8}})"}) {
    const DecoderConfig config = Read("gemma3_text", spelling).value();
    const auto rope_of = [&](int layer) {
      return Describe(config.ropes.at(config.layers[layer].attention.rope_index));
    };
    EXPECT_EQ(rope_of(5), "linear theta=1000000 factor=8");
    EXPECT_EQ(rope_of(4), "default theta=10000");
    EXPECT_EQ(config.max_context, 131072);
  }
}

TEST(ConfigTest, Phi3TakesTwoOlderNamesForLongRope) {
  const auto frequencies = [](std::string_view type) {
    const std::string members =
        Cat(R"("head_dim": 2, "max_position_embeddings": 4097, "rope_scaling": {"type": ")", type,
            R"(", "short_factor": [2], "long_factor": [4]})");
    return RopeFrequencies(Read("phi3", members).value().ropes.at(0), 2);
  };
  for (const char* type : {"longrope", "su", "yarn"})
    EXPECT_THAT(frequencies(type), ElementsAre(0.5));
}

TEST(ConfigTest, EverySpellingOfRopeMeansTheSame) {
  for (const char* spelling : {
           R"("rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 2})",
           R"("rope_theta": 500.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0})",
           R"("rope_theta": 500, "rope_parameters": {"type": "linear", "factor": 2})",
           R"("rope_scaling": {"rope_type": "linear", "factor": 2, "rope_theta": 500})",
           R"("rope_theta": 7, "rope_scaling": {},
              "rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 500})",
       }) {
    EXPECT_EQ(Describe(Read("llama", spelling).value().ropes.at(0)), "linear theta=500 factor=2");
  }
}

TEST(ConfigTest, LinearAndYarnScalingStretchTheContext) {
  const auto context = [](int max_positions, std::string_view scaling) {
    const std::string members = Cat(R"("max_position_embeddings": )", max_positions,
                                    R"(, "rope_scaling": {)", scaling, "}");
    return Read("llama", members).value().max_context;
  };
  const std::string original = R"("original_max_position_embeddings": 8192, )";
  EXPECT_EQ(context(4096, R"("type": "linear", "factor": 4)"), 16384);
  EXPECT_EQ(context(10240, original + R"("type": "yarn", "factor": 4)"), 32768);
  EXPECT_EQ(context(32768, original + R"("type": "yarn", "factor": 4)"), 32768);
  EXPECT_EQ(context(131072, original + R"("type": "llama3", "factor": 32,
                                          "low_freq_factor": 1, "high_freq_factor": 4)"),
            131072);
}

TEST(ConfigTest, EosTokensAreTheUnionOfBothFiles) {
  EXPECT_THAT(Read("llama", R"("eos_token_id": 9)", R"({"eos_token_id": [7, 9, 5]})")->eos_tokens,
              ElementsAre(5, 7, 9));
  EXPECT_THAT(Read("llama", R"("eos_token_id": [9, 8])", R"({"eos_token_id": 7})")->eos_tokens,
              ElementsAre(7, 8, 9));
  EXPECT_THAT(Read("llama", R"("eos_token_id": [-1, 9, 32000])")->eos_tokens, ElementsAre(9));
}

TEST(ConfigTest, TheDefaultEosTokenAppliesOnlyIfNeitherFileHasTheKey) {
  EXPECT_THAT(Read("llama")->eos_tokens, ElementsAre(2));
  EXPECT_THAT(Read("llama", "", R"({"eos_token_id": 7})")->eos_tokens, ElementsAre(7));
  EXPECT_THAT(Read("llama", R"("eos_token_id": null)")->eos_tokens, IsEmpty());
}

TEST(ConfigTest, ABrokenGenerationConfigIsRefused) {
  EXPECT_THAT(Read("llama", "", "{"), FailsWith("generation_config.json: not valid JSON"));
  EXPECT_THAT(Read("llama", "", R"({"eos_token_id": ["</s>"]})"),
              FailsWith("generation_config.json: eos_token_id is a list"));
}

TEST(ConfigTest, WhatIsUnsupportedOrAbsurdIsRefusedByName) {
  const std::array<const char*, 3> cases[] = {
      {"mamba", "", R"(model_type is "mamba", but the supported types are gemma, gemma2)"},
      {"llama", R"("is_causal": false)", "is_causal is false"},
      {"llama", R"("hidden_act": "gelu")", R"(hidden_act is "gelu")"},
      {"llama", R"("hidden_act": 1)", "hidden_act is 1, but it must be a string"},
      {"llama", R"("hidden_size": "64")", R"(hidden_size is "64", but it must be an integer)"},
      {"llama", R"("hidden_size": 64.5)", "hidden_size is 64.5"},
      {"llama", R"("hidden_size": 8)", "heads of an even size up to 4096, not 0"},
      {"llama", R"("head_dim": 7)", "head_dim is 7"},
      {"llama", R"("vocab_size": 4294967808)", "vocab_size is 4294967808"},
      {"llama", R"("num_hidden_layers": -1)", "num_hidden_layers is -1"},
      {"llama", R"("num_attention_heads": 0)", "num_attention_heads is 0"},
      {"llama", R"("num_key_value_heads": 5)", "cannot share 5 KV heads"},
      {"llama", R"("rms_norm_eps": -1e-5)", "rms_norm_eps is -1e-05"},
      {"llama", R"("mlp_bias": "no")", R"(mlp_bias is "no")"},
      {"llama", R"("rope_theta": 0)", "rope_theta is 0"},
      {"llama", R"("partial_rotary_factor": 0.5)", "partial_rotary_factor is 0.5"},
      {"llama", R"("rope_scaling": "yarn")", "it must be an object"},
      {"llama", R"("rope_scaling": {"type": "dynamic"})", R"(rope_scaling.type is "dynamic")"},
      {"llama", R"("rope_parameters": {"rope_type": "x"})", R"(rope_parameters.rope_type is "x")"},
      {"llama", R"("rope_scaling": {"factor": 2})", "no rope_type"},
      {"llama", R"("rope_scaling": {"type": "yarn"})", "rope_scaling.factor is not set"},
      {"llama", R"("rope_scaling": {"type": "llama3", "factor": 8})", "low_freq_factor is not set"},
      {"llama", R"("rope_parameters": {"full_attention": {}})", "rope_parameters.full_attention"},
      {"llama",
       R"("rope_parameters": {"rope_theta": 1e6}, "rope_scaling": {"type": "yarn", "factor": 4})",
       "rope_scaling overrides it"},
      {"mistral", R"("sliding_window": 0)", "sliding_window is 0"},
      {"qwen3", R"("layer_types": ["full_attention"])", "num_hidden_layers is 32"},
      {"qwen3", R"("num_hidden_layers": 1, "layer_types": ["mamba"])", R"("mamba" is neither)"},
      {"qwen3", R"("num_hidden_layers": 1, "layer_types": ["sliding_attention"])",
       "needs a sliding_window"},
      {"gemma", R"("use_bidirectional_attention": true)", "use_bidirectional_attention is true"},
      {"gemma", R"("partial_rotary_factor": 0.5)", "rotates only whole heads"},
      {"gemma2", R"("hidden_activation": "gelu")", R"(hidden_activation is "gelu")"},
      {"gemma2", R"("attn_logit_softcapping": 0)", "attn_logit_softcapping is 0"},
      {"gemma2", R"("sliding_window": null)", "sliding_window is null"},
      {"gemma3_text", R"("attn_logit_softcapping": 50)", "attn_logit_softcapping is 50"},
      {"gemma3_text", R"("sliding_window_pattern": 0)", "sliding_window_pattern is 0"},
      {"gemma3_text", R"("rope_parameters": {"rope_theta": 9})", "rope_parameters.rope_theta is 9"},
      {"gemma3_text", R"("rope_scaling": {"type": "linear", "factor": 8})", "rope_type is not set"},
      {"gemma3_text", R"("rope_scaling": {"factor": 8}, "rope_parameters": {"full_attention": {}})",
       "rope_parameters has full_attention too"},
      {"gemma3_text", R"("head_dim": 2, "rope_scaling": {"rope_type": "longrope",
                         "short_factor": [1], "long_factor": [2]})",
       "longrope must serve all layers"},
      {"gemma3", R"("text_config": {"model_type": "llama"})", "text_config.model_type"},
      {"gemma3", R"("text_config": {"final_logit_softcapping": 30})", "text_config.final_logit"},
      {"phi", R"("partial_rotary_factor": 0.3)", "leaves it 19 of a head's 64 elements"},
      {"phi", R"("partial_rotary_factor": 0)", "leaves it 0 of"},
      {"phi", R"("rope_parameters": {"partial_rotary_factor": 0.25},
                 "rope_scaling": {"type": "linear", "factor": 2})",
       "rope_scaling overrides it"},
      {"phi3", R"("rope_scaling": {"type": "linear", "factor": 2})", "default and longrope"},
      {"phi3", R"("rope_scaling": {"type": "longrope", "short_factor": [1]})",
       "short_factor is a list of 1, but it needs a factor for each of 48 frequencies"},
      {"phi3", R"("rope_scaling": {"type": "longrope", "short_factor": [0]})", "a list of numbers"},
      {"phi3", R"("head_dim": 2, "rope_scaling": {"type": "longrope", "short_factor": [1],
                  "long_factor": [2], "long_mscale": 1.2})",
       "long_mscale is 1.2"},
      {"llama", R"("rope_scaling": {"type": "mrope"})", R"(rope_scaling.type is "mrope")"},
      {"granite", R"("logits_scaling": 0)", "logits_scaling is 0"},
      {"smollm3", R"("no_rope_layers": [1, 0])", "num_hidden_layers is 36"},
      {"olmo3", R"("rope_theta": 10000)", "disagree on which layers use it"},
      {"ministral3", "", "rope_parameters.llama_4_scaling_beta is not set"},
      {"mixtral", R"("num_experts_per_tok": 9)", "there are only 8 experts"},
      {"gpt_oss", R"("swiglu_limit": 7.0)", "gpt-oss needs its YaRN settings"},
      {"gpt_oss", R"("swiglu_limit": 9, "rope_scaling": {"rope_type": "default"})", "it must be 7"},
      {"qwen3_moe", R"("num_experts": 2000)", "num_experts is 2000"},
      {"qwen3_moe", R"("num_experts_per_tok": 33)", "an integer from 1 to 32"},
      {"qwen3_5_text", R"("num_hidden_layers": 3)",
       "full_attention_interval is not set, but at least one of the 3 layers must have full "
       "attention"},
      {"qwen3_5_text", R"("num_hidden_layers": 1, "layer_types": ["linear_attention"])",
       "layer_types is a list of 1, but at least one"},
      {"qwen3_5_text", R"("num_hidden_layers": 1, "layer_types": ["sliding_attention"])",
       "neither full_attention nor linear_attention"},
      {"qwen3_5_text", R"("layer_types": ["full_attention"])", "num_hidden_layers is 32"},
      {"qwen3_5_text", R"("linear_num_value_heads": 128)",
       "linear_num_value_heads is 128, but with these heads a layer's recurrent state takes"},
      {"qwen3_5_text", R"("linear_num_key_heads": 5)", "cannot share 5 key heads"},
      {"qwen3_5_text", R"("linear_conv_kernel_dim": 1)", "linear_conv_kernel_dim is 1"},
      {"qwen3_5_text", R"("hidden_act": "gelu_new")", "has only silu"},
      {"qwen3_5_text", R"("head_dim": 8, "rope_scaling": {"type": "longrope", "short_factor": [1],
                          "long_factor": [2]})",
       "longrope is not supported with recurrent"},
      {"qwen3_5_moe", R"("text_config": {"model_type": "qwen3_5_text"})", "text_config.model_type"},
      {"gemma4", R"("text_config": {"use_bidirectional_attention": "all"})",
       R"(text_config.use_bidirectional_attention is "all")"},
      {"gemma4_text", R"("global_head_dim": 7)", "global_head_dim is 7"},
      {"gemma4_text", R"("attention_k_eq_v": true, "num_global_key_value_heads": 3)",
       "num_global_key_value_heads is 3"},
      {"gemma4_text", R"("per_layer_config": {"30": {}})", "numbered from 0 to 29"},
      {"gemma4_text", R"("per_layer_config": {"5": {"head_dim": 8}})", "must have the same heads"},
      {"gemma4_text", R"("per_layer_config": {"5": {"intermediate_size": 8}})",
       "per_layer_config.5.intermediate_size is 8"},
      {"gemma4_text", R"("num_kv_shared_layers": 30)", "num_kv_shared_layers is 30"},
      {"gemma4_text", R"("num_kv_shared_layers": 25)", "layer 5 has no earlier one"},
      {"gemma4_text", R"("vocab_size_per_layer_input": 9)", "vocab_size_per_layer_input is 9"},
      {"gemma4_text", R"("enable_moe_block": true)", "num_experts is not set"},
      {"gemma4_text", R"("enable_moe_block": true, "num_experts": 2, "top_k_experts": 3)",
       "there are only 2 experts"},
      {"gemma4_text", R"("rope_theta": 500)", "rope_theta is 500"},
      {"gemma4_text", R"("rope_parameters": {})", "rope_parameters.full_attention is not set"},
      {"gemma4_text", R"("rope_parameters": {"full_attention": {"rope_type": "default"}})",
       "full_attention.rope_theta is not set"},
      {"gemma4_text", R"("rope_parameters": {"full_attention": {"rope_theta": 9,
                                                              "rope_type": "yarn"}})",
       "default and proportional"},
      {"gemma4_text", R"("rope_parameters": {"full_attention": {"rope_theta": 9,
                         "rope_type": "default", "partial_rotary_factor": 0.5}})",
       "only the type proportional"},
      {"mistral3", "", "text_config is not set"},
      {"mistral3", R"("text_config": {"model_type": "mistral4"})", "text_config.model_type"},
      {"mistral3", R"("text_config": {"layer_types": []})", "transformers ignores it"},
      {"gpt2", R"("n_head": 7)", "n_head is 7"},
      {"gpt2", R"("scale_attn_by_inverse_layer_idx": true)", "scale_attn_by_inverse_layer_idx"},
      {"gpt2", R"("add_cross_attention": true)", "add_cross_attention"}};
  for (const auto& [model_type, members, fault] : cases) {
    EXPECT_THAT(Read(model_type, members).status(), FailsWith(fault)) << members;
  }
}

}  // namespace
}  // namespace kvrelay::test
