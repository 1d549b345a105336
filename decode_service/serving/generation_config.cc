#include "decode_service/serving/generation_config.h"

#include <algorithm>
#include <limits>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "common/base/json.h"
#include "common/base/log.h"
#include "common/base/status.h"
#include "common/engine/validate.h"
#include "common/model/settings.h"
#include "decode_service/serving/generation.h"

namespace kvrelay {
namespace {

constexpr double kMaxFloat = std::numeric_limits<float>::max();
constexpr int kMaxInt = std::numeric_limits<int>::max();

// Settings by which transformers would choose other tokens, and that neither we nor vLLM take from
// the file. Each comes with the number that turns it off, if it has one.
constexpr std::pair<const char*, std::optional<double>> kUnsupported[] = {
    {"bad_words_ids", {}},
    {"begin_suppress_tokens", {}},
    {"dola_layers", {}},
    {"encoder_no_repeat_ngram_size", 0},
    {"encoder_repetition_penalty", 1},
    {"epsilon_cutoff", 0},
    {"eta_cutoff", 0},
    {"exponential_decay_length_penalty", {}},
    {"force_words_ids", {}},
    {"forced_bos_token_id", {}},
    {"forced_eos_token_id", {}},
    {"guidance_scale", 1},
    {"min_length", 0},
    {"no_repeat_ngram_size", 0},
    {"num_beams", 1},
    {"penalty_alpha", 0},
    {"sequence_bias", {}},
    {"top_h", {}},
    {"typical_p", 1},
    {"watermarking_config", {}}};

void WarnOfUnsupported(const std::filesystem::path& path, const Json& object) {
  for (const auto& [key, off] : kUnsupported) {
    const Json* value = FindMember(object, key);
    if (!value || value->empty() || (value->is_number() && value->get<double>() == off)) continue;
    LogWarning(path.string(), " sets ", key,
               ", which is not supported: tokens are chosen without it, unlike in transformers");
  }
}

// Overrides `defaults` with what `settings`, which reads `object`, has.
void Read(Settings settings, const Json& object, GenerationDefaults& defaults) {
  SamplingParams& sampling = defaults.sampling;
  const auto read_number = [&](const char* key, double max, float& target) {
    target = static_cast<float>(settings.Number(key, target, 0, max));
  };
  read_number("temperature", kMaxFloat, sampling.temperature);
  read_number("top_p", kMaxFloat, sampling.top_p);
  read_number("min_p", 1, sampling.min_p);
  read_number("repetition_penalty", kMaxFloat, sampling.repetition_penalty);
  sampling.top_p = std::clamp(sampling.top_p, kLeastTopP, 1.0f);
  if (sampling.repetition_penalty == 0) settings.Refuse("repetition_penalty", "it must be above 0");
  sampling.top_k = settings.Int("top_k", sampling.top_k, -1, kMaxInt);
  for (const Token token : settings.Ints("suppress_tokens")) {
    sampling.logit_bias.emplace_back(token, -kMaxLogitBias);
  }

  if (settings.Has("max_new_tokens")) {
    defaults.max_tokens =
        std::min(settings.Int("max_new_tokens", 1, 1, kMaxInt), kMaxWindowedOutput);
  }
  defaults.min_tokens = settings.Int("min_new_tokens", defaults.min_tokens, 0);
  if (const Json* strings = FindMember(object, "stop_strings")) {
    defaults.stop_strings = strings->is_string() ? std::vector{strings->get<std::string>()}
                                                 : settings.Texts("stop_strings");
    const absl::Status status = ValidateStopStrings(defaults.stop_strings);
    if (!status.ok()) settings.Refuse("stop_strings", MessageOf(status));
  }
}

}  // namespace

absl::StatusOr<GenerationDefaults> ReadGenerationDefaults(const ModelFiles& files) {
  const bool is_model_config = !files.Has("generation_config.json");
  const std::string_view name = is_model_config ? "config.json" : "generation_config.json";
  const std::string path = files.PathOf(name);
  KVRELAY_ASSIGN_OR_RETURN(const Json json, files.ReadObject(name));
  Settings settings(json, path);

  GenerationDefaults defaults;
  // Without `do_sample`, transformers is greedy and vLLM samples. Clients of a server expect the
  // latter, so only a model that asks for it is greedy.
  bool samples = true;
  const auto read = [&](Settings section, const Json& object) {
    Read(section, object, defaults);
    samples = section.Flag("do_sample", samples);
    WarnOfUnsupported(path, object);
  };
  const Json* text_config = is_model_config ? FindMember(json, "text_config") : nullptr;
  if (text_config) read(settings.Section("text_config"), *text_config);
  read(settings, json);
  KVRELAY_RETURN_IF_ERROR(settings.status());
  if (!samples) defaults.sampling.temperature = 0;
  return defaults;
}

}  // namespace kvrelay
