#pragma once

#include <absl/status/statusor.h>

#include <filesystem>

#include "common/engine/generator.h"

namespace kvrelay {

// Reads the model's own settings from generation_config.json or, like transformers, from
// config.json if there is no such file. docs/openai.md lists what is taken from it.
absl::StatusOr<GenerationDefaults> ReadGenerationDefaults(const std::filesystem::path& folder);

}  // namespace kvrelay
