#include "common/model/architectures.h"

#include "common/base/status.h"
#include "common/model/families/families.h"

namespace kvrelay {
namespace {

struct Architecture {
  std::string_view model_type;
  DecoderConfig (*read)(Settings&);
};

constexpr Architecture kArchitectures[] = {
    {"gemma", families::Gemma},
    {"gemma2", families::Gemma2},
    {"gemma3", families::Gemma3},
    {"gemma3_text", families::Gemma3Text},
    {"gemma4", families::Gemma4},
    {"gemma4_text", families::Gemma4Text},
    {"gpt2", families::Gpt2},
    {"gpt_oss", families::GptOss},
    {"granite", families::Granite},
    {"granitemoe", families::GraniteMoe},
    {"llama", families::Llama},
    {"ministral", families::Mistral},
    {"ministral3", families::Ministral3},
    {"mistral", families::Mistral},
    {"mistral3", families::Mistral3},
    {"mixtral", families::Mixtral},
    {"olmo2", families::Olmo2},
    {"olmo3", families::Olmo3},
    {"phi", families::Phi},
    {"phi3", families::Phi3},
    {"qwen2", families::Qwen2},
    {"qwen2_5_vl", families::Qwen2_5Vl},
    {"qwen3", families::Qwen3},
    {"qwen3_5", families::Qwen3_5},
    {"qwen3_5_moe", families::Qwen3_5Moe},
    {"qwen3_5_moe_text", families::Qwen3_5MoeText},
    {"qwen3_5_text", families::Qwen3_5Text},
    {"qwen3_moe", families::Qwen3Moe},
    {"qwen3_vl", families::Qwen3Vl},
    {"smollm3", families::SmolLm3},
    {"stablelm", families::StableLm},
};

}  // namespace

DecoderConfig ReadArchitecture(Settings& settings) {
  const std::string model_type = settings.Text("model_type", "");
  std::string known;
  for (const Architecture& architecture : kArchitectures) {
    if (architecture.model_type == model_type) {
      DecoderConfig config = architecture.read(settings);
      config.model_type = model_type;
      return config;
    }
    known += Cat(known.empty() ? "" : ", ", architecture.model_type);
  }
  settings.RefuseUnsupported("model_type", Cat("the supported types are ", known));
  return {};
}

}  // namespace kvrelay
