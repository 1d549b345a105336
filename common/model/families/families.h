// A function for each model_type. It reads config.json as ReadArchitecture() describes.
#pragma once

#include "common/model/config.h"
#include "common/model/settings.h"

namespace kvrelay::families {

DecoderConfig Gemma(Settings& settings);
DecoderConfig Gemma2(Settings& settings);
DecoderConfig Gemma3(Settings& settings);
DecoderConfig Gemma3Text(Settings& settings);
DecoderConfig Gemma4(Settings& settings);
DecoderConfig Gemma4Text(Settings& settings);
DecoderConfig Gpt2(Settings& settings);
DecoderConfig GptOss(Settings& settings);
DecoderConfig Granite(Settings& settings);
DecoderConfig GraniteMoe(Settings& settings);
DecoderConfig Llama(Settings& settings);
DecoderConfig Ministral3(Settings& settings);
DecoderConfig Mistral(Settings& settings);
DecoderConfig Mistral3(Settings& settings);
DecoderConfig Mixtral(Settings& settings);
DecoderConfig Olmo2(Settings& settings);
DecoderConfig Olmo3(Settings& settings);
DecoderConfig Phi(Settings& settings);
DecoderConfig Phi3(Settings& settings);
DecoderConfig Qwen2(Settings& settings);
DecoderConfig Qwen2_5Vl(Settings& settings);
DecoderConfig Qwen3(Settings& settings);
DecoderConfig Qwen3Moe(Settings& settings);
DecoderConfig Qwen3Vl(Settings& settings);
DecoderConfig Qwen3_5(Settings& settings);
DecoderConfig Qwen3_5Moe(Settings& settings);
DecoderConfig Qwen3_5MoeText(Settings& settings);
DecoderConfig Qwen3_5Text(Settings& settings);
DecoderConfig SmolLm3(Settings& settings);
DecoderConfig StableLm(Settings& settings);

}  // namespace kvrelay::families
