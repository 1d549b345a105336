#pragma once

#include <absl/status/statusor.h>

#include "common/base/model_files.h"
#include "common/engine/request.h"
#include "common/text/stop_matcher.h"

namespace kvrelay {

// The model's own settings, for whatever a request leaves open.
struct GenerationDefaults {
  SamplingParams sampling;
  int min_tokens = 0;
  int max_tokens = StopRules::kNoLimit;
  StopStrings stop_strings;
};

// Reads the model's settings from generation_config.json or, like transformers, from config.json if
// there is no such file. docs/openai.md lists what is taken from it.
absl::StatusOr<GenerationDefaults> ReadGenerationDefaults(const ModelFiles& files);

}  // namespace kvrelay
